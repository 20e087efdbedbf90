"""Triggers from HTTP requests."""

from .request import Delivery, Reply, WebhookRejected, WebhookRequest, WebhookVerifier
from .server import WebhookMount, WebhookServer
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
