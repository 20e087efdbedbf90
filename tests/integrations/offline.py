"""Keeps the SDKs on loopback, whatever keys and settings the machine has."""

import os
import socket

import pytest

_PREFIXES = ("OPENAI_", "ANTHROPIC_", "GEMINI_", "GOOGLE_", "GCE_", "ADK_", "OTEL_")


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    for name in list(os.environ):
        if name.startswith(_PREFIXES) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setenv("GOOGLE_GENAI_USE_ENTERPRISE", "false")  # or ADK looks for a metadata server
    monkeypatch.setenv("ADK_DISABLE_LOAD_DOTENV", "1")
    look_up, strays = socket.getaddrinfo, []

    def guarded(host, *args, **kwargs):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            strays.append(host)
            raise PermissionError(f"a test tried to reach {host!r}")
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert not strays
