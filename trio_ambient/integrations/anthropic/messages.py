"""Our contents as Anthropic's messages, with only the thinking that it will take back."""

import base64
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby

from ...agents.llm.history import as_json
from ...events import Content, Part
from .._provider.model import Json, encodable
from .._provider.notes import notes_of

_EMPTY = {"type": "text", "text": "[An empty message.]"}


class Prefix:
    """A digest of all that comes before a block: the system prompt, the tools and the messages.

    A thinking block's signature holds only behind the prefix that it was made with, and behind
    another the whole request is refused. So each is stored with this, and sent only if it matches.
    """

    def __init__(self, body: Json) -> None:
        self._hash = hashlib.sha256()
        self.add("system", {"system": body.get("system"), "tools": body.get("tools")})
        for message in body.get("messages", ()):
            for block in message["content"]:
                self.add(message["role"], block)

    def add(self, role: str, block: Json) -> None:
        self._hash.update(json.dumps([role, encodable(block)], sort_keys=True).encode())

    def digest(self) -> str:
        return self._hash.hexdigest()[:32]


def messages(contents: tuple[Content, ...], prefix: Prefix) -> list[Json]:
    """``prefix`` starts as that of the system prompt and the tools."""
    sent = []
    for role, part, block in _blocks(contents):
        is_signed = block["type"] in ("thinking", "redacted_thinking")
        if is_signed and notes_of(part).get("prefix") != prefix.digest():
            continue
        prefix.add(role, block)
        sent.append((role, block))
    return [
        {"role": role, "content": [block for _, block in run]}
        for role, run in groupby(sent, lambda each: each[0])
    ]


def _blocks(contents: tuple[Content, ...]) -> Iterator[tuple[str, Part, Json]]:
    abandoned = _abandoned_server_calls(contents)
    for content in contents:
        role = "assistant" if content.role == "model" else "user"
        blocks = [(part, block) for part in content.parts if (block := block_of(part))]
        if not blocks and role == "user":
            yield role, Part(), _EMPTY
        yield from ((role, *each) for each in blocks if each[1].get("id") not in abandoned)


def _abandoned_server_calls(contents: tuple[Content, ...]) -> set[str]:
    """Those that a paused turn left without a result, once a user has spoken since."""
    waiting: set[str] = set()
    abandoned: set[str] = set()
    for content in contents:
        if content.role != "model" and not all(p.function_response for p in content.parts):
            abandoned |= waiting
        for block in _server_blocks(content.parts):
            if block["type"].endswith("tool_use"):
                waiting.add(block["id"])
            waiting.discard(block.get("tool_use_id", ""))
    return abandoned & waiting


def _server_blocks(parts: Iterable[Part]) -> Iterator[Json]:
    return (block for part in parts if (block := notes_of(part).get("block")))


def block_of(part: Part) -> Json | None:
    """``None`` for a part that has nothing to send. Anthropic refuses blank text."""
    notes = notes_of(part)
    if call := part.function_call:
        return {"type": "tool_use", "id": _call_id(call.id), "name": call.name, "input": call.args}
    if result := part.function_response:
        return {
            "type": "tool_result",
            "tool_use_id": _call_id(result.id),
            "content": as_json(result.response),
            "is_error": result.response.keys() == {"error"},
        }
    if part.thought:
        return notes.get("block") or _thinking(part)
    if part.text is not None:
        cited = {"citations": notes["citations"]} if "citations" in notes else {}
        return {"type": "text", "text": part.text, **cited} if part.text.strip() else None
    if blob := part.inline_data:
        data = base64.b64encode(blob.data).decode()
        return _media(
            blob.mime_type, {"type": "base64", "media_type": blob.mime_type, "data": data}
        )
    if file := part.file_data:
        return _media(file.mime_type, {"type": "url", "url": file.file_uri})
    return None


def _call_id(call_id: str | None) -> str:
    """Other servers' ids, such as ``functions.look:0``, have characters that Anthropic refuses."""
    return re.sub(r"[^\w-]", "_", call_id or "", flags=re.ASCII)


def _thinking(part: Part) -> Json | None:
    """Thinking must go back with its signature, and cannot go back without one."""
    if not (signature := (part.thought_signature or b"").decode(errors="replace")):
        return None
    if part.text is None:
        return {"type": "redacted_thinking", "data": signature}
    return {"type": "thinking", "thinking": part.text, "signature": signature}


def _media(mime_type: str | None, source: Json) -> Json:
    return {"type": "document" if mime_type == "application/pdf" else "image", "source": source}
