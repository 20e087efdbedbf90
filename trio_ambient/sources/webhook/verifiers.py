"""Verifiers for well-known senders. Secrets are compared in constant time, and never shown."""

import hmac
import logging
import time
from base64 import b64decode, b64encode
from binascii import hexlify
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl

import trio

from ...errors import missing_extra
from ...values import seconds
from .bodies import INLINE_BYTES, is_urlencoded, parse_form, parse_json
from .request import Delivery, Reply, WebhookRejected, WebhookRequest, WebhookVerifier

Secrets = str | bytes | Iterable[str | bytes]

logger = logging.getLogger("trio_ambient.triggers.webhook")

_MAX_SSL_CHECK_BYTES = 1024

GOOGLE_KEYS_URL = "https://www.googleapis.com/oauth2/v3/certs"
CLOCK_SKEW_SECONDS = 60

_GOOGLE_ISSUERS = ("https://accounts.google.com", "accounts.google.com")


class SecretVerifier(WebhookVerifier):
    """Holds one secret, or several while they are being rotated."""

    def __init__(self, secret: Secrets, principal: str) -> None:
        one = isinstance(secret, str | bytes) or not isinstance(secret, Iterable)
        secrets: list[Any] = [secret] if one else list(secret)
        self._keys = [self._checked_key(each) for each in secrets or [None]]
        if not isinstance(principal, str) or not principal:
            raise ValueError("principal must be a non-empty string")
        self.principal = principal

    def _checked_key(self, secret: Any) -> bytes:
        if secret is not None and not isinstance(secret, str | bytes):
            raise TypeError(f"a secret is a str or bytes, not a {type(secret).__name__}")
        if secret is None or not secret.strip() or not (key := self._key(secret)):
            raise ValueError(f"{type(self).__name__} got an empty secret; is its variable unset?")
        return key

    def _key(self, secret: str | bytes) -> bytes:
        return secret.encode(errors="surrogateescape") if isinstance(secret, str) else secret

    def _check_signature(
        self, message: bytes, offered: Iterable[bytes], encode: Callable[[bytes], bytes]
    ) -> None:
        """Reject unless the HMAC-SHA256 of ``message``, as ``encode`` writes it, was offered."""
        expected = [encode(hmac.digest(key, message, "sha256")) for key in self._keys]
        if not any_match(offered, expected):
            raise WebhookRejected("the signature does not match")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} for {self.principal!r}>"


class TimedVerifier(SecretVerifier):
    """For schemes that sign the time as well, so that an old request cannot be replayed."""

    def __init__(self, secret: Secrets, principal: str, tolerance: float | timedelta) -> None:
        super().__init__(secret, principal)
        if not (tolerance := seconds(tolerance, "tolerance")) > 0:
            raise ValueError(f"tolerance must be positive, not {tolerance!r}")
        self._tolerance = tolerance

    def _check_time(self, timestamp: bytes) -> None:
        if not timestamp.isdigit() or len(timestamp) > 15:
            raise WebhookRejected("the timestamp is not a number of seconds")
        age = time.time() - int(timestamp)
        if abs(age) > self._tolerance:
            raise WebhookRejected(f"the timestamp is {abs(age):.0f} s away from this host's clock")


def any_match(offered: Iterable[bytes], expected: list[bytes]) -> bool:
    return any(hmac.compare_digest(theirs, ours) for theirs in offered for ours in expected)


def required_header(request: WebhookRequest, name: str) -> bytes:
    """The header's bytes as they were sent, which need not be ASCII."""
    if not (value := request.header(name)):
        raise WebhookRejected(f"the {name} header is missing")
    try:
        return value.encode("latin-1")
    except UnicodeEncodeError:
        raise WebhookRejected(f"the {name} header is not bytes") from None


def form_fields(request: WebhookRequest) -> dict[str, Any] | None:
    """The fields, if the body is a URL-encoded form."""
    if not is_urlencoded(request.content, request._content_type):
        return None
    return parse_form(request.content, request._content_type)


def _json_in(form: dict[str, Any]) -> Any:
    if (text := text_at(form, "payload")) is None:
        raise ValueError("the form has no 'payload' field that is text")
    return parse_json(text.encode())


def text_at(payload: Any, key: str) -> str | None:
    value = payload.get(key) if isinstance(payload, dict) else None
    return value if isinstance(value, str) else None


class TokenVerifier(SecretVerifier):
    """Expects the secret in ``header``, bare or after ``Bearer``.

    Args:
        secret: The token. A list gives several, while one is being rotated.
        header: The header that carries it.
        query: A parameter of the URL to read instead, for a sender that cannot set headers.
        principal: What ``trigger.principal`` is set to.
    """

    def __init__(
        self,
        secret: Secrets,
        header: str = "authorization",
        *,
        query: str | None = None,
        principal: str = "token",
    ) -> None:
        super().__init__(secret, principal)
        if not header or query == "":
            raise ValueError("the name of the header or query parameter is empty")
        if query is not None and header != "authorization":
            raise ValueError("pass `header` or `query`, not both")
        self._header = header.lower()
        self._query = query
        self.secret_headers = (self._header,)

    def _key(self, secret: str | bytes) -> bytes:
        return super()._key(secret).strip()  # HTTP strips a header's value, so spaces never arrive

    def verify(self, request: WebhookRequest) -> str:
        if not any_match(self._offered(request), self._keys):
            raise WebhookRejected("the token does not match")
        return self.principal

    def _offered(self, request: WebhookRequest) -> list[bytes]:
        if self._query is not None:
            # A "+" is far more often base64 pasted into a URL than a space.
            pairs = parse_qsl(request.query.replace("+", "%2B"))
            return [value.encode() for name, value in pairs if name == self._query][:1]
        value = required_header(request, self._header)
        scheme, _, token = value.partition(b" ")
        return [value, token.strip()] if scheme.lower() == b"bearer" else [value]


class GitHubVerifier(SecretVerifier):
    """Checks ``X-Hub-Signature-256``, takes either content type, and answers ``ping``.

    The trigger's id is ``X-GitHub-Delivery``, which a redelivery repeats. GitHub signs the body
    alone, so only TLS stops a captured request from being sent again under another id or event.

    Args:
        secret: The webhook's secret. A list gives several, while one is being rotated.
        principal: What ``trigger.principal`` is set to.
    """

    max_body_bytes = 25 * 2**20
    secret_headers = ("x-hub-signature-256", "x-hub-signature")

    def __init__(self, secret: Secrets, *, principal: str = "github") -> None:
        super().__init__(secret, principal)

    def verify(self, request: WebhookRequest) -> str:
        signature = required_header(request, "x-hub-signature-256")
        self._check_signature(request.body, [signature], lambda mac: b"sha256=" + hexlify(mac))
        return self.principal

    def interpret(self, request: WebhookRequest) -> Delivery | Reply:
        if request.header("x-github-event") == "ping":
            return Reply(200, "pong\n")
        form = form_fields(request)
        payload = request.json() if form is None else _json_in(form)
        return Delivery(payload, request.header("x-github-delivery"))


class SlackVerifier(TimedVerifier):
    """Checks ``X-Slack-Signature`` with the app's signing secret, and answers Slack's checks.

    The trigger's id is the ``event_id``, or the ``trigger_id`` of a command or an interaction.
    The payload's ``token``, which is an older secret of the app, is left out.

    Args:
        secret: The app's signing secret. A list gives several, while one is being rotated.
        tolerance: How far the signed time may differ from this host's clock.
        principal: What ``trigger.principal`` is set to.
    """

    secret_headers = ("x-slack-signature",)

    def __init__(
        self, secret: Secrets, *, tolerance: float | timedelta = 300.0, principal: str = "slack"
    ) -> None:
        super().__init__(secret, principal, tolerance)

    def answer_handshake(self, request: WebhookRequest) -> Reply | None:
        """Slack tests a command's certificate with a small form, which it does not sign."""
        body = request.body
        if len(body) > _MAX_SSL_CHECK_BYTES or not is_urlencoded(body, request._content_type):
            return None
        return Reply(200) if b"ssl_check=1" in body.strip().split(b"&") else None

    def verify(self, request: WebhookRequest) -> str:
        signature = required_header(request, "x-slack-signature")
        timestamp = required_header(request, "x-slack-request-timestamp")
        self._check_time(timestamp)
        message = b":".join((b"v0", timestamp, request.body))
        self._check_signature(message, [signature], lambda mac: b"v0=" + hexlify(mac))
        return self.principal

    def interpret(self, request: WebhookRequest) -> Delivery | Reply:
        payload = _slack_payload(request)
        if text_at(payload, "type") == "url_verification":
            if (challenge := text_at(payload, "challenge")) is None:
                raise ValueError("the url_verification has no 'challenge'")
            return Reply(200, challenge)
        if text_at(payload, "type") == "app_rate_limited":  # a notice, and not an event
            logger.warning(
                "Slack is dropping events of the team %r: the app is over its rate limit",
                text_at(payload, "team_id"),
            )
            return Reply(200)
        if isinstance(payload, dict):
            payload.pop("token", None)
        return Delivery(payload, text_at(payload, "event_id") or text_at(payload, "trigger_id"))


def _slack_payload(request: WebhookRequest) -> Any:
    """An event is JSON, a command is a form, and an interaction is JSON inside a form."""
    form = form_fields(request)
    if form is None:
        return request.json()
    return _json_in(form) if "payload" in form else form


class StripeVerifier(TimedVerifier):
    """Checks ``Stripe-Signature`` with the endpoint's ``whsec_`` secret, prefix and all.

    The trigger's id is the event's.

    Args:
        secret: The endpoint's secret. A list gives several, while one is being rotated.
        tolerance: How far the signed time may differ from this host's clock.
        principal: What ``trigger.principal`` is set to.
    """

    secret_headers = ("stripe-signature",)

    def __init__(
        self, secret: Secrets, *, tolerance: float | timedelta = 300.0, principal: str = "stripe"
    ) -> None:
        super().__init__(secret, principal, tolerance)

    def verify(self, request: WebhookRequest) -> str:
        header = required_header(request, "stripe-signature")
        items = [item.strip().partition(b"=") for item in header.split(b",")]
        timestamp = next((value for name, _, value in items if name == b"t"), b"")
        self._check_time(timestamp)
        # Stripe sends a `v1` for each active secret. Other schemes are weaker, and are ignored.
        signatures = [value for name, _, value in items if name == b"v1"]
        self._check_signature(timestamp + b"." + request.body, signatures, hexlify)
        return self.principal

    def interpret(self, request: WebhookRequest) -> Delivery:
        payload = request.json()
        return Delivery(payload, text_at(payload, "id"))


class StandardWebhooksVerifier(TimedVerifier):
    """Checks ``v1`` signatures. A ``str`` secret is ``whsec_`` and base64; bytes are the key.

    The trigger's id is ``webhook-id``. A ``webhook-challenge`` is answered with the first secret.
    Asymmetric signatures are not supported.

    Args:
        secret: The endpoint's secret. A list gives several, the newest first.
        tolerance: How far the signed time may differ from this host's clock.
        principal: What ``trigger.principal`` is set to.
    """

    secret_headers = ("webhook-signature", "svix-signature")

    def __init__(
        self,
        secret: Secrets,
        *,
        tolerance: float | timedelta = 300.0,
        principal: str = "standard-webhooks",
    ) -> None:
        super().__init__(secret, principal, tolerance)

    def _key(self, secret: str | bytes) -> bytes:
        if isinstance(secret, bytes):
            return secret
        text = secret.strip().removeprefix("whsec_").rstrip("=")
        try:
            return b64decode(text + "=" * (-len(text) % 4), validate=True)
        except ValueError:
            raise ValueError("a Standard Webhooks secret is 'whsec_' and then base64") from None

    def verify(self, request: WebhookRequest) -> str:
        prefix = _header_prefix(request)
        signatures = required_header(request, f"{prefix}-signature").split()
        timestamp = required_header(request, f"{prefix}-timestamp")
        self._check_time(timestamp)
        message = b".".join((required_header(request, f"{prefix}-id"), timestamp, request.body))
        self._check_signature(message, signatures, lambda mac: b"v1," + b64encode(mac))
        return self.principal

    def interpret(self, request: WebhookRequest) -> Delivery | Reply:
        if request.header("webhook-challenge"):
            return self._answer_challenge(required_header(request, "webhook-challenge"))
        return Delivery(request.json(), request.header(f"{_header_prefix(request)}-id"))

    def _answer_challenge(self, challenge: bytes) -> Reply:
        """The endpoint verification extension: prove that we hold the secret."""
        key = hmac.digest(self._keys[0], b"wev-v1", "sha256")
        proof = b64encode(hmac.digest(key, challenge, "sha256")).decode()
        return Reply(200, headers={"webhook-challenge-response": f"v1,{proof}"})


def _header_prefix(request: WebhookRequest) -> str:
    """Signature, time and id are all read with one prefix, so an unsigned id is never used."""
    svix_only = request.header("svix-signature") and not request.header("webhook-signature")
    return "svix" if svix_only else "webhook"


class MetaVerifier(SecretVerifier):
    """Checks ``X-Hub-Signature-256``, and answers the GET with which Meta checks an address.

    Args:
        secret: The app secret. A list gives several, while one is being rotated.
        verify_token: The string that you entered as "Verify token" in the app's dashboard.
        principal: What ``trigger.principal`` is set to.
    """

    max_body_bytes = 3 * 2**20
    secret_headers = ("x-hub-signature-256", "x-hub-signature")

    def __init__(self, secret: Secrets, *, verify_token: str, principal: str = "meta") -> None:
        super().__init__(secret, principal)
        self._verify_token = self._checked_key(verify_token)

    def answer_handshake(self, request: WebhookRequest) -> Reply | None:
        if request.method != "GET" or request.query_param("hub.mode") != "subscribe":
            return None
        offered = request.query_param("hub.verify_token") or ""
        if not any_match([offered.encode()], [self._verify_token]):
            raise WebhookRejected("hub.verify_token does not match")
        return Reply(200, request.query_param("hub.challenge") or "")

    def verify(self, request: WebhookRequest) -> str:
        signature = required_header(request, "x-hub-signature-256")
        self._check_signature(request.body, [signature], lambda mac: b"sha256=" + hexlify(mac))
        return self.principal


class MicrosoftGraphVerifier(SecretVerifier):
    """Checks each notification's ``clientState``, and answers Graph's ``validationToken``.

    The payload is the whole body, ``{"value": [...]}``, with ``clientState`` left out. Graph
    batches the notifications of several subscriptions, so one that has another ``clientState`` is
    logged and left out, and the others pass. Resource data is passed on encrypted, and its
    ``validationTokens`` are not checked.

    Args:
        secret: The subscription's ``clientState``. A list gives several.
        principal: What ``trigger.principal`` is set to.
    """

    def __init__(self, secret: Secrets, *, principal: str = "microsoft-graph") -> None:
        super().__init__(secret, principal)
        self._parsing = trio.CapacityLimiter(1)

    def answer_handshake(self, request: WebhookRequest) -> Reply | None:
        token = request.query_param("validationToken") if request.method == "POST" else None
        return None if token is None else Reply(200, token)

    async def verify(self, request: WebhookRequest) -> str:
        """Return the principal. Cancellation waits for a large body that is being parsed."""
        # The secret is in the body, so anyone can have us parse one. That must stall no task.
        if len(request.body) <= INLINE_BYTES:
            self._check_client_states(request)
        else:
            await trio.to_thread.run_sync(self._check_client_states, request, limiter=self._parsing)
        return self.principal

    def interpret(self, request: WebhookRequest) -> Delivery:
        payload = request.json()
        ours, others = list[Any](), list[Any]()
        for notification in payload["value"]:
            (ours if self._is_ours(notification) else others).append(notification)
        if others:
            logger.warning(
                "left out %d notifications whose clientState does not match, of subscriptions %r",
                len(others),
                sorted({str(text_at(each, "subscriptionId"))[:100] for each in others})[:10],
            )
        payload["value"] = ours
        for notification in ours:
            del notification["clientState"]
        return Delivery(payload)

    def _check_client_states(self, request: WebhookRequest) -> None:
        try:
            payload = request.json()
        except ValueError:
            raise WebhookRejected("the body is not JSON") from None
        notifications = payload.get("value") if isinstance(payload, dict) else None
        if not isinstance(notifications, list) or not notifications:
            raise WebhookRejected("the body has no notifications")
        if not any(map(self._is_ours, notifications)):
            raise WebhookRejected("no clientState matches")

    def _is_ours(self, notification: Any) -> bool:
        state = text_at(notification, "clientState") or ""
        return any_match([state.encode(errors="surrogatepass")], self._keys)


class GoogleOIDCVerifier(WebhookVerifier):
    """Checks the ``Bearer`` token's signature, issuer, time, audience and service account.

    The principal is the service account's address. Needs the ``oidc`` extra. Clocks may differ by
    60 s. The keys are fetched again when they expire or a token names an unknown one, at most every
    10 s. If that fails, known keys serve for a day, and other requests get 500 and are resent.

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
        self._audiences = _text_list("audience", audience)
        self._accounts = [name.lower() for name in _text_list("service_account", service_account)]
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
                issuer=_GOOGLE_ISSUERS,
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


def _text_list(argument: str, value: str | Iterable[str]) -> list[str]:
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise ValueError(f"{argument} must be a non-empty str, or a list; is its variable unset?")
    return [name.strip() for name in names]
