"""The public names have docstrings, and docs/api.md shows their real signatures."""

import enum
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import trio_ambient
import trio_ambient.integrations
from trio_ambient.ambient.options import Options

REFERENCE = (Path(__file__).parents[1] / "docs/api.md").read_text()
CORE = {name: getattr(trio_ambient, name) for name in trio_ambient.__all__}
MODULES = ["trio_ambient", "trio_ambient.testing", "trio_ambient.console"] + [
    f"trio_ambient.integrations.{module.name}"
    for module in pkgutil.iter_modules(trio_ambient.integrations.__path__)
    if not module.name.startswith("_")
]
# Users are given these and never call their constructors.
MADE_BY_THE_LIBRARY = {
    *("Cancellable", "Context", "Inspector", "IntakeClosed", "Run", "RunHandle", "RunTimedOut"),
    *("Schedules", "Store", "StoreQueue", "ToolContext"),
}


@pytest.fixture(params=MODULES)
def exported(request):
    try:
        module = importlib.import_module(request.param)
    except ImportError as error:
        pytest.skip(str(error))
    return {name: getattr(module, name) for name in module.__all__}


def arguments_to_describe(cls):
    is_protocol = getattr(cls, "_is_protocol", False)
    if is_protocol or issubclass(cls, enum.Enum) or cls.__name__ in MADE_BY_THE_LIBRARY:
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


def test_every_public_name_is_in_the_reference(exported):
    assert [name for name in exported if not re.search(rf"\b{name}\b", REFERENCE)] == []


TOKEN = re.compile(
    r"""
    (?P<awaited>await\ |async\ (?!with))?
    (?P<call>\w[\w.]*) \( (?P<arguments> (?: [^()] | \([^()]*\) )* ) \)
    | (?<=\ ) \. (?P<attribute>\w+)
    | ^[A-Z]\w*
    """,
    re.M | re.X,
)


def entries():
    """Each `name(arguments)` and `.attribute` of the reference, with the class that it is under.

    A line that starts with a class's name begins its entry. A `#` begins a remark.
    """
    text = "".join(re.findall(r"^```text(\n.*?)^```", REFERENCE, re.S | re.M))
    text = re.sub(r"<[^<>]+>", "...", re.sub(r"#.*", "", text))  # a default given in words
    owner = None
    for found in TOKEN.finditer(text):
        if text[found.start() - 1] == "\n":
            owner = CORE.get(re.match(r"\w*", found[0])[0], owner)
        if found["call"] or found["attribute"]:
            yield owner, found


def look_up(owner, dotted):
    first, *rest = dotted.split(".")
    found = CORE[first] if first in CORE else getattr(owner, first)
    for name in rest:
        found = getattr(found, name)
    return found


def written(arguments):
    """The parameters in this text, as `inspect` gives them."""
    return list(
        inspect.signature(eval(f"(lambda {arguments}: None)", {**CORE})).parameters.values()
    )


def differences(documented, real):
    def shape(parameters):
        positional = [each.name for each in parameters if each.kind < each.KEYWORD_ONLY]
        return positional, sorted(each.name for each in parameters)

    if shape(documented) != shape(real):
        yield f"it takes {inspect.Signature(real)}"
        return
    defaults = {each.name: each.default for each in real}
    for each in documented:
        default = defaults[each.name]
        is_right = default is not each.empty if each.default is ... else each.default == default
        if not is_right:
            yield f"{each.name} defaults to {default!r}"


def parameters_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [each for each in parameters if each.name != "self" and not each.name.startswith("_")]


def test_the_reference_has_the_real_signatures():
    calls = [(owner, found) for owner, found in entries() if found["call"]]
    faults = []
    for owner, found in calls:
        function = look_up(owner, found["call"])
        problems = list(differences(written(found["arguments"]), parameters_of(function)))
        if bool(found["awaited"]) != inspect.iscoroutinefunction(function):
            problems.append("`await` is missing, or wrong")
        faults += [f"{found['call']}: {problem}" for problem in problems]
    assert len(calls) > 100
    assert faults == []


def test_the_factories_take_the_constructor_s_options():
    its_own = {"agent", "source", "invoker", "config", "handler", "name"}
    taken = {each.name for each in parameters_of(trio_ambient.AmbientAgent)}
    assert set(Options.__annotations__) == taken - its_own


def has_attribute(cls, name):
    """Also one that only instances have."""
    code = "".join(
        inspect.getsource(base)
        for base in cls.__mro__
        if base.__module__.startswith("trio_ambient")
    )
    return hasattr(cls, name) or re.search(rf"^    {name}:|self\.{name}\b", code, re.M)


def test_the_attributes_in_the_reference_exist():
    attributes = [(owner, found["attribute"]) for owner, found in entries() if found["attribute"]]
    assert len(attributes) > 100
    assert [(cls.__name__, name) for cls, name in attributes if not has_attribute(cls, name)] == []
