"""What every page is built with: its request and form, the templates, and its ways to answer."""

import hmac
import json
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib import resources
from typing import Any, NoReturn
from urllib.parse import parse_qsl

import attrs
import jinja2
import trio
from markupsafe import Markup
from starlette.datastructures import ImmutableMultiDict
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from ..queue.records import short_id
from . import formats
from .catalog import Catalog

MAX_FORM_BYTES = 6 * 2**20  # a megabyte of JSON, percent-encoded again by the sign-in page
_MAX_FIELDS = 1000
_MEDIA_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}

Form = ImmutableMultiDict[str, str]


class Problem(Exception):
    """Ends a request with a page that says what happened."""

    def __init__(self, status: int, title: str, detail: str) -> None:
        super().__init__(status, title, detail)
        self.status, self.title, self.detail = status, title, detail


class Renderer:
    """Reads its files once, when it is made."""

    def __init__(self) -> None:
        self.assets = {
            name: (text, _MEDIA_TYPES[name.rpartition(".")[2]])
            for name, text in _files_in("static").items()
        }
        self._one_at_a_time = trio.CapacityLimiter(1)
        self._environment = jinja2.Environment(
            loader=jinja2.DictLoader(_files_in("templates")),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            finalize=_finalize,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._environment.filters.update(
            as_json=formats.as_json,
            as_run=formats.as_run,
            as_text=formats.as_text,
            brief=formats.brief,
            dollars=formats.dollars,
            duration=formats.duration,
            exact_duration=formats.exact_duration,
            in_words=formats.in_words,
            rate=formats.rate,
            relative=formats.relative,
            short_id=short_id,
            ticks=formats.ticks,
            number="{:,}".format,
            from_millis=lambda millis: datetime.fromtimestamp(millis / 1000, UTC),
        )

    async def render(self, template: str, values: Mapping[str, object]) -> bytes:
        """In a thread, so that a large page holds up no run. If cancelled, it is abandoned."""
        return await trio.to_thread.run_sync(
            lambda: self._environment.get_template(template).render(values).encode(),
            abandon_on_cancel=True,
            limiter=self._one_at_a_time,
        )


@attrs.define
class PageContext:
    """One request. ``notice_key`` signs notices, so that a link cannot make one up."""

    request: Request
    catalog: Catalog
    renderer: Renderer
    read_only: bool
    notice_key: bytes = attrs.field(repr=False)
    form: Form = attrs.field(factory=Form, repr=False)
    is_signed_in: bool = False

    @property
    def prefix(self) -> str:
        """Where the console is mounted."""
        return str(self.request.scope.get("root_path", "")).rstrip("/")

    @property
    def path(self) -> list[str]:
        """Its segments, without the prefix."""
        path = str(self.request.scope["path"]).removeprefix(f"{self.prefix}/")
        return [] if path == self.prefix else [each for each in path.split("/") if each]

    @property
    def here(self) -> str:
        """This page's address. It is rebuilt from its parts, so it cannot lead to another site."""
        query = self.request.query_params
        return self.url(*self.path, **{name: query.getlist(name) for name in query})

    def query(self, name: str) -> str | None:
        return self.request.query_params.get(name) or None

    def url(self, /, *parts: object, **query: object) -> str:
        return formats.address(self.prefix, parts, query)

    async def read_form(self) -> None:
        body = bytearray()
        while True:
            if (message := await self.request.receive())["type"] != "http.request":
                raise ClientDisconnect
            body += message.get("body", b"")
            if len(body) > MAX_FORM_BYTES:
                advice = f"A form may have {MAX_FORM_BYTES:,} bytes."
                raise Problem(413, "That is too large", advice)
            if not message.get("more_body"):
                break
        self.form = parse_form(body.decode(errors="replace"))

    async def page(self, template: str, status: int = 200, /, **values: object) -> Response:
        notice, proof = self.query("notice") or "", self.query("proof") or ""
        is_our_notice = hmac.compare_digest(proof.encode(), self._proof(notice).encode())
        common = {
            "url": self.url,
            "query": self.query,
            "form": self.form,
            "form_id": self.form.get("form_id") or secrets.token_hex(8),
            "notice": notice if is_our_notice else "",
            "read_only": self.read_only,
            "is_signed_in": self.is_signed_in,
            "is_change": self.request.method == "POST",
            "section": next(iter(self.path), ""),
            "uncut": self.query("full") is not None,
            "uncut_url": self.url(*self.path, full=1),
        }
        return HTMLResponse(await self.renderer.render(template, common | values), status)

    def redirect(self, /, *parts: object, **query: object) -> Response:
        return RedirectResponse(self.url(*parts, **query), 303)

    def done(self, notice: str, /, *parts: object, **query: object) -> Response:
        """Every change ends so: on a page that says what happened, and is safe to reload."""
        notice = formats.visible(formats.brief(notice, 1000))
        return self.redirect(*parts, **query, notice=notice, proof=self._proof(notice))

    def _proof(self, notice: str) -> str:
        return hmac.digest(self.notice_key, notice.encode(), "sha256").hex()[:32]


def parse_form(text: str) -> Form:
    """Browsers send each line break of a field as CRLF, whatever was typed."""
    fields = parse_qsl(text, True, max_num_fields=_MAX_FIELDS)
    return Form([(name, value.replace("\r\n", "\n")) for name, value in fields])


async def parse_json(text: str, what: str) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"JSON has no {constant}")

    try:
        return await trio.to_thread.run_sync(
            lambda: json.loads(text, parse_constant=refuse), abandon_on_cancel=True
        )
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} must be JSON: {error}") from None


def _finalize(value: object) -> object:
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return formats.visible(str(value)) if is_text else value


def _files_in(folder: str) -> dict[str, str]:
    files = (resources.files(__package__) / folder).iterdir()
    return {file.name: file.read_text("utf-8") for file in files}
