"""``trio-ambient approvals``, ``approve`` and ``reject``."""

import getpass
import json
from typing import Any

import attrs
import click

from ..run.approval import Approval
from ..stores import Store
from .store_command import json_value, store_command
from .terminal import json_line, one_line


def _login() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return None


def _answer(text: str) -> Any:
    try:
        # `int` raises on NaN and Infinity, so that those answers are taken as text.
        return json.loads(text, parse_constant=int)
    except (ValueError, RecursionError):
        return text


def _args(_: object, __: object, text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    if not isinstance(args := json_value(text), dict):
        raise click.BadParameter("""it must be a JSON object, such as '{"issue": 7}'""")
    return args


_by_option = click.option("--by", default=_login, help="Who decides. By default, your login name.")


@store_command
@click.option("--queue", help="Only this queue's.")
@click.option("-n", "--limit", type=click.IntRange(1), default=50, show_default=True)
async def approvals(store: Store, as_json: bool, queue: str | None, limit: int) -> list[str]:
    """List what waits for a person, oldest first."""
    found = await store.approvals(queue=queue, limit=limit)
    if as_json:
        return [_as_json(each) for each in found]
    return [line for each in found for line in _in_words(each)] or ["nothing awaits approval"]


@store_command
@click.argument("approval_id", metavar="ID")
@click.option("--args", callback=_args, metavar="JSON", help="All the arguments to run with.")
@click.option("--answer", type=_answer, metavar="X", help="For a question: JSON, or else a text.")
@_by_option
async def approve(store: Store, as_json: bool, approval_id: str, **decision: Any) -> list[str]:
    """Let a call run, or answer a question."""
    approval = await store.approval(approval_id)
    await approval.approve(**decision)
    return [_decided(approval, as_json)]


@store_command
@click.argument("approval_id", metavar="ID")
@click.option("--reason", help="What the model, or the code that asked, is told.")
@_by_option
async def reject(store: Store, as_json: bool, approval_id: str, **decision: Any) -> list[str]:
    """Refuse a call or a question."""
    approval = await store.approval(approval_id)
    await approval.reject(**decision)
    return [_decided(approval, as_json)]


def _decided(approval: Approval, as_json: bool) -> str:
    return _as_json(approval) if as_json else f"{approval.id} {approval.status}"


def _as_json(approval: Approval) -> str:
    names = (field.name for field in attrs.fields(Approval) if not field.name.startswith("_"))
    return json_line({name: getattr(approval, name) for name in names})


def _in_words(approval: Approval) -> list[str]:
    """Never shortened: what is cut off could be the argument that matters."""
    expires = f"{approval.expires_at.astimezone():%Y-%m-%d %H:%M:%S}"
    what = approval.args if approval.tool else approval.question
    return [
        one_line(
            f"{approval.id}  queue {approval.queue}  run {approval.run_id}  expires {expires}"
        ),
        f"    {approval.tool or 'question:'} {_visible(json.dumps(what, ensure_ascii=False))}",
        *([f"    {_visible(approval.question)}"] if approval.tool and approval.question else []),
    ]


def _visible(text: str) -> str:
    """Also escapes what takes no space on the screen, which could hide part of an argument."""
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in text)
