"""Writes api.md from the public names' signatures and docstrings: ``python -m docs.write_api``.

It imports every integration, so it needs the ``dev`` extra.
"""

import ast
import enum
import importlib
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

import attrs

import trio_ambient
import trio_ambient.integrations

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# API reference

<!-- Written from the docstrings by `python -m docs.write_api`. Edit those, not this page. -->

Durations are in seconds. Each async function says what cancellation does to it. `run`,
`subscribe()`, `Runner.run()` and `open_store()` raise a lone error unwrapped, and several as a
group. See also the [error codes](errors.md) and the [extras](extras.md).
"""
# The core's names are grouped by the package that defines them. Any other comes under the first.
SECTIONS = {
    "The ambient agent": (),
    "Runs and queues": ("run", "queue"),
    "Sources": ("sources",),
    "Agents and sessions": ("agents", "sessions"),
    "Events": ("events",),
    "Stores": ("stores",),
}
# Users are given these and never call their constructors.
MADE_BY_THE_LIBRARY = {
    *("Approval", "Cancellable", "Context", "Inspector", "IntakeClosed", "Run", "RunHandle"),
    *("RunTimedOut", "Schedules", "Store", "StoreQueue", "ToolContext"),
}


def public_modules():
    """The modules that users import from, besides ``trio_ambient`` itself."""
    top = {module.name for module in pkgutil.iter_modules(trio_ambient.__path__)}
    integrations = pkgutil.iter_modules(trio_ambient.integrations.__path__)
    names = [name for name in ("client", "console", "testing") if name in top]
    names += [f"integrations.{each.name}" for each in integrations if each.name[0] != "_"]
    return [f"trio_ambient.{name}" for name in names]


def exported(module):
    return {name: getattr(module, name) for name in getattr(module, "__all__", ())}


def section_of(value):
    package = (inspect.getmodule(value).__name__ + ".").split(".")[1]
    first = next(iter(SECTIONS))
    return next((title for title, packages in SECTIONS.items() if package in packages), first)


def syntax_of(value):
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def prose(docstring):
    """A docstring as Markdown. Each entry under a heading such as ``Args:`` becomes a bullet."""
    text = inspect.cleandoc(docstring or "").replace("``", "`")

    def bullets(section):
        entries = re.sub(r"^(\S[^:\n]*):", r"- `\1`:", textwrap.dedent(section[2]), flags=re.M)
        return ("" if section[1] == "Args" else f"{section[1]}:\n\n") + entries

    return re.sub(r"^(Args|Attributes|Raises):\n((?: {4}.*\n?)+)", bullets, text, flags=re.M)


def default_text(value):
    """The same on every machine and Python version, so with no address and no private name."""
    if isinstance(value, enum.Enum) and value is not attrs.NOTHING:
        return f"{type(value).__name__}.{value.name}"
    if inspect.isclass(value):
        return value.__name__
    members = value if isinstance(value, tuple) else (value,)
    is_plain = all(isinstance(each, str | bytes | int | float | None) for each in members)
    return repr(value) if is_plain else "..."


def signature(name, function):
    """Without annotations, which an editor shows and which would triple its length."""
    words, after_star = [], False
    for each in inspect.signature(function).parameters.values():
        if each.name in ("self", "cls") or each.name.startswith("_"):
            continue
        if each.kind is each.KEYWORD_ONLY and not after_star:
            words.append("*")
        after_star = each.kind in (each.VAR_POSITIONAL, each.KEYWORD_ONLY)
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        default = "" if each.default is each.empty else f"={default_text(each.default)}"
        words.append(f"{stars}{each.name}{default}")
    call = f"{name}({', '.join(words)})"
    if inspect.iscoroutinefunction(function):
        return f"await {call}"
    return f"async with {call}" if inspect.isasyncgenfunction(inspect.unwrap(function)) else call


def block(code):
    return "```text\n" + textwrap.fill(code, 100, subsequent_indent="    ") + "\n```"


def attributes(cls):
    """The names that the class's body declares, each with the docstring that follows it."""
    body = syntax_of(cls).body
    for node, following in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.AnnAssign | ast.Assign):
            name = ast.unparse(node.target if isinstance(node, ast.AnnAssign) else node.targets[0])
            has_text = isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)
            if not name.startswith("_"):
                yield name, following.value.value if has_text else None


def describe_class(name, cls):
    is_protocol = getattr(cls, "_is_protocol", False)
    has_constructor = inspect.isfunction(cls.__init__) and not is_protocol
    is_made_by_users = has_constructor and not issubclass(cls, enum.Enum)
    arguments = ()
    if is_made_by_users and name not in MADE_BY_THE_LIBRARY:
        arguments = inspect.signature(cls).parameters
        yield block(signature(name, cls))
    yield prose(cls.__doc__)
    members = [each for each in vars(cls) if each[0] != "_" or each == "__call__"]
    if "__init__" in vars(cls) and cls.__init__.__doc__ and not hasattr(cls, "__attrs_attrs__"):
        yield prose(cls.__init__.__doc__)
    described, methods = dict(attributes(cls)), []
    for each in members:
        member = inspect.getattr_static(cls, each)
        if isinstance(member, property):
            described[each] = member.__doc__
        elif inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            owner = "" if inspect.isfunction(member) else f"{name}."
            method = getattr(cls, each)
            methods += [f"#### `{signature(owner + each, method)}`", prose(method.__doc__)]
    mentioned = {*arguments, *re.findall(r"^ +(\w+):", cls.__doc__ or "", re.M)}
    if bare := [each for each, text in described.items() if not text and each not in mentioned]:
        yield f"It has {', '.join(f'`{each}`' for each in bare)}."
    yield "\n".join(
        f"- `{each}`: {' '.join(prose(text).split())}" for each, text in described.items() if text
    )
    yield from methods


def describe(name, value):
    yield f"### `{name}`"
    if inspect.isclass(value):
        yield from describe_class(name, value)
    elif inspect.ismodule(value):
        yield prose(value.__doc__)
        for inner, each in exported(value).items():
            yield from describe(f"{name}.{inner}", each)
    else:
        yield block(signature(name, value))
        yield prose(value.__doc__)


def render():
    sections = {title: {} for title in SECTIONS}
    for name, value in exported(trio_ambient).items():
        sections[section_of(value)][name] = value
    for name in public_modules():
        if names := exported(importlib.import_module(name)):
            sections[f"`{name}`"] = names
    pieces = [INTRODUCTION.strip()]
    for title, names in sections.items():
        pieces.append(f"## {title}")
        if title in SECTIONS:
            pieces.append("Import these from `trio_ambient`.")
        pieces.append(" · ".join(f"[{n}](#{n.lower()})" for n in names))
        pieces += [piece for name, value in names.items() for piece in describe(name, value)]
    return "\n\n".join(piece.strip() for piece in pieces if piece) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
