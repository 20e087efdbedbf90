"""Verifiers for well-known senders, one file each."""

from .github import GitHubVerifier
from .google_oidc import GoogleOIDCVerifier
from .meta import MetaVerifier
from .microsoft_graph import MicrosoftGraphVerifier
from .slack import SlackVerifier
from .standard_webhooks import StandardWebhooksVerifier
from .stripe import StripeVerifier
from .token import TokenVerifier

__all__ = [
    "GitHubVerifier",
    "GoogleOIDCVerifier",
    "MetaVerifier",
    "MicrosoftGraphVerifier",
    "SlackVerifier",
    "StandardWebhooksVerifier",
    "StripeVerifier",
    "TokenVerifier",
]
