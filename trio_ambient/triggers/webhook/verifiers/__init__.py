"""Verifiers for well-known senders, one file each."""

from .github import GitHubVerifier
from .slack import SlackVerifier
from .standard_webhooks import StandardWebhooksVerifier
from .stripe import StripeVerifier
from .token import TokenVerifier

__all__ = [
    "GitHubVerifier",
    "SlackVerifier",
    "StandardWebhooksVerifier",
    "StripeVerifier",
    "TokenVerifier",
]
