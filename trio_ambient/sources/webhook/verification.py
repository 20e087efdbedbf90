"""Call a verifier's hooks, which may be async, with a deadline and a check of what they return."""

import inspect
from collections.abc import Awaitable
from typing import TypeVar

import trio

from .request import Reply, WebhookRejected, WebhookRequest, WebhookVerifier

VERIFY_SECONDS = 10.0

T = TypeVar("T")


async def answer_handshake(verifier: WebhookVerifier, request: WebhookRequest) -> Reply | None:
    if (hook := getattr(verifier, "answer_handshake", None)) is None:
        return None
    if inspect.isawaitable(reply := hook(request)):
        reply = await _in_time(reply)
    if reply is not None and not isinstance(reply, Reply):
        raise TypeError(f"answer_handshake must return a Reply or None, not {type(reply).__name__}")
    return reply


async def verify(verifier: WebhookVerifier, request: WebhookRequest) -> str:
    principal = verifier.verify(request)
    if inspect.isawaitable(principal):
        principal = await _in_time(principal)
    if not isinstance(principal, str) or not principal:
        raise WebhookRejected(f"the verifier gave no principal, but a {type(principal).__name__}")
    return principal


async def _in_time(result: Awaitable[T]) -> T:
    with trio.fail_after(VERIFY_SECONDS):
        return await result
