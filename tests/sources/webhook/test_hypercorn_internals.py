"""What ``hypercorn_engine.py`` relies on, so that a new version fails here first."""

import inspect
import re
from pathlib import Path
from unittest.mock import Mock

import h11
import pytest
from hypercorn.config import Config
from hypercorn.protocol import ProtocolWrapper
from hypercorn.trio.worker_context import WorkerContext

import trio_ambient

CHANGED = "Hypercorn or h11 has changed: update sources/webhook/hypercorn_engine.py"
ARGUMENTS = ["app", "config", "context", "task_group", "state", "ssl", "client", "server", "send"]


def test_the_protocol_takes_our_arguments_and_keeps_its_parser_where_we_replace_it():
    parameters = inspect.signature(ProtocolWrapper).parameters
    required = [name for name, each in parameters.items() if each.default is each.empty]
    assert required == ARGUMENTS, CHANGED
    wrapper = ProtocolWrapper(**{name: Mock() for name in ARGUMENTS})
    parser = getattr(getattr(wrapper, "protocol", None), "connection", None)
    assert type(parser) is h11.Connection, CHANGED


@pytest.mark.parametrize(
    "path",
    [
        "config.keep_alive_max_requests",
        "config.h2_max_concurrent_streams",
        "config.include_server_header",
        "context.terminated.set",
        "parser.they_are_waiting_for_100_continue",
    ],
)
def test_the_attributes_that_we_use_exist(path):
    found = Mock(config=Config(), context=WorkerContext(None), parser=h11.Connection(h11.SERVER))
    for name in path.split("."):
        assert hasattr(found, name), f"{path} is gone. {CHANGED}"
        found = getattr(found, name)


def test_no_other_module_uses_them():
    internal = re.compile(r"^\s*(from|import) (h11|hypercorn\.(protocol|events|trio\.))", re.M)
    sources = Path(trio_ambient.__file__).parent.rglob("*.py")
    users = [path.name for path in sources if internal.search(path.read_text())]
    assert users == ["hypercorn_engine.py"]
