"""Google's OIDC tokens, with which Pub/Sub, Eventarc and Cloud Scheduler authenticate."""

from collections.abc import Iterable

from ....errors import missing_extra
from ..request import WebhookRejected, WebhookRequest, WebhookVerifier
from .base import required_header

GOOGLE_KEYS_URL = "https://www.googleapis.com/oauth2/v3/certs"
CLOCK_SKEW_SECONDS = 60

_ISSUERS = ("https://accounts.google.com", "accounts.google.com")


class GoogleOIDCVerifier(WebhookVerifier):
    """Checks the ``Bearer`` token's signature, issuer, time, audience and service account.

    The principal is the service account's address. Needs the ``oidc`` extra.

    Args:
        audience: The audience set on the subscription, by default its push URL; or a list.
        service_account: The address of the account that may send, or a list. It is required
            because anyone with a Google account can get a token for any audience.
        keys_url: Where to fetch the signing keys: an HTTPS URL, or HTTP on loopback.
    """

    secret_headers = ("authorization", "x-serverless-authorization")

    def __init__(
        self,
        audience: str | Iterable[str],
        service_account: str | Iterable[str],
        *,
        keys_url: str = GOOGLE_KEYS_URL,
    ) -> None:
        try:
            from .signing_keys import SigningKeys
        except ModuleNotFoundError as error:
            raise missing_extra("oidc", "GoogleOIDCVerifier") from error
        self._audiences = _names("audience", audience)
        self._accounts = [name.lower() for name in _names("service_account", service_account)]
        self._keys = SigningKeys(keys_url)

    async def verify(self, request: WebhookRequest) -> str:
        """Return the service account. If cancelled while fetching keys, the next call fetches."""
        import jwt

        scheme, _, token = required_header(request, "authorization").partition(b" ")
        if scheme.lower() != b"bearer":
            raise WebhookRejected("the authorization header has no Bearer token")
        try:
            key = await self._keys.find(jwt.get_unverified_header(token.strip()).get("kid"))
            if key is None:
                raise WebhookRejected("the token is not signed with one of Google's keys")
            claims = jwt.decode(
                token.strip(),
                key,
                algorithms=["RS256"],
                audience=self._audiences,
                issuer=_ISSUERS,
                leeway=CLOCK_SKEW_SECONDS,
                options={"require": ["exp", "iat"]},
            )
        except jwt.PyJWTError as error:
            # Only the type, since the message may quote the token.
            raise WebhookRejected(f"the token is not valid: {type(error).__name__}") from None
        account = str(claims.get("email")).lower()
        if claims.get("email_verified") is not True or account not in self._accounts:
            raise WebhookRejected(f"{account} is not a verified, allowed service account")
        return account

    def __repr__(self) -> str:
        return f"<GoogleOIDCVerifier for {', '.join(self._accounts)}>"


def _names(argument: str, value: str | Iterable[str]) -> list[str]:
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise ValueError(f"{argument} must be a non-empty str, or a list; is its variable unset?")
    return [name.strip() for name in names]
