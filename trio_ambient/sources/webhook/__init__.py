"""Triggers from HTTP requests."""

from .mount import WebhookMount
from .request import Delivery, Reply, WebhookRejected, WebhookRequest, WebhookVerifier
from .server import WebhookServer
from .trigger import WebhookTrigger

__all__ = [
    "Delivery",
    "Reply",
    "WebhookMount",
    "WebhookRejected",
    "WebhookRequest",
    "WebhookServer",
    "WebhookTrigger",
    "WebhookVerifier",
]
