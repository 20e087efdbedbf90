"""The public names have docstrings, and docs/api.md is what they give."""

import enum
import importlib
import inspect
import re

import pytest

from docs import write_api
from trio_ambient import WhenBusy


@pytest.fixture(params=["trio_ambient", *write_api.public_modules()])
def exported(request):
    try:
        return write_api.exported(importlib.import_module(request.param))
    except ImportError as error:
        pytest.skip(str(error))


def arguments_to_describe(cls):
    is_protocol = getattr(cls, "_is_protocol", False)
    if is_protocol or issubclass(cls, enum.Enum) or cls.__name__ in write_api.MADE_BY_THE_LIBRARY:
        return []
    if cls.__init__ is Exception.__init__:
        return []
    fields = getattr(cls, "__attrs_attrs__", ())
    private = {field.alias for field in fields if field.name.startswith("_")}
    # Every part of an event inherits `extra`, which has a docstring of its own.
    names = set(inspect.signature(cls).parameters) - private - {"extra"}
    return sorted(name for name in names if not name.startswith("_"))


def test_every_public_name_has_a_docstring(exported):
    assert [name for name, each in exported.items() if not each.__doc__] == []


def is_described(cls, argument):
    text = f"{cls.__doc__}\n{cls.__init__.__doc__}"
    return re.search(rf"``{argument}``|^ +{argument}:", text, re.M)


def test_every_constructor_argument_is_described(exported):
    missing = [
        f"{cls.__name__}({argument})"
        for cls in filter(inspect.isclass, exported.values())
        for argument in arguments_to_describe(cls)
        if not is_described(cls, argument)
    ]
    assert missing == []


def test_the_reference_is_up_to_date():
    try:
        expected = write_api.render()
    except ImportError as error:
        pytest.skip(str(error))
    is_current = write_api.PAGE.read_text() == expected
    assert is_current, "docs/api.md is stale: run `python -m docs.write_api` and commit it"


def test_the_reference_gives_a_signature_as_it_is_called():
    async def send(self, text, /, *rest, urgent=False, policy=WhenBusy.SKIP, clock=print, **more):
        pass

    assert write_api.signature("send", send) == (
        "await send(text, *rest, urgent=False, policy=WhenBusy.SKIP, clock=..., **more)"
    )
