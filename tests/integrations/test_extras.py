import subprocess
import sys

SCRIPT = """
import importlib, sys
import trio_ambient, trio_ambient.testing
optional = {"openai", "anthropic", "google.genai", "google.adk", "mcp", "opentelemetry", "pydantic"}
assert not optional & sys.modules.keys(), optional & sys.modules.keys()
sys.modules.update(dict.fromkeys([*optional, "google"]))
for name in sys.argv[1:]:
    try:
        importlib.import_module(f"trio_ambient.integrations.{name}")
    except ImportError as error:
        print(error)
"""


def test_the_core_imports_no_extra_and_a_missing_one_gives_the_install_command():
    names = ["openai", "anthropic", "gemini", "mcp", "adk", "opentelemetry"]
    lines = subprocess.check_output([sys.executable, "-c", SCRIPT, *names], text=True).splitlines()
    for name, line in zip(names, lines, strict=True):
        assert f"pip install '.[{name}]'" in line
