"""The text that a person who opens a mail sees."""

import re
from collections import Counter
from html.parser import HTMLParser
from typing import NamedTuple

_NEVER_SHOWN = {"script", "style", "template", "title"}
_BLOCKS = {"blockquote", "br", "div", "hr", "li", "p", "pre", "table", "tr"}
_HEADINGS = {f"h{level}" for level in range(1, 7)}
_CELLS = {"td", "th"}
_NO_END_TAG = {"area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "wbr"}
_OPTIONAL_END_TAG = {"li", "p", "td", "th", "tr"}

_INVISIBLE = "[\u00ad\u034f\u200b-\u200d\u2060\ufeff]"
_PADDING = re.compile(
    # One such character inside a word belongs to Persian, Hindi or an emoji, and stays.
    rf"{_INVISIBLE}{{2,}}|(?<!\S){_INVISIBLE}|{_INVISIBLE}(?!\S)"
    # Tag characters spell out ASCII that nobody sees. Only a region's flag needs them.
    "|(?<![\U0001f3f4\U000e0020-\U000e007f])[\U000e0020-\U000e007f]+"
)
_CSS_COMMENT = re.compile(r"/\*.*?(?:\*/|\Z)|<!--|-->", re.DOTALL)
_TAG = re.compile(r"^\w+")
_ZERO = re.compile(r"[0.]+(px|pt|r?em|%)?")


def without_padding(text: str) -> str:
    """Newsletters fill their preview line with hundreds of invisible characters."""
    return _PADDING.sub("", text)


def html_to_text(html: str) -> str:
    """A line for each block that is shown, with each link's address after its text."""
    collector = _TextCollector()
    # The parser raises on a `<![` that it does not know, where a browser sees a comment. It is not
    # closed, because that takes quadratic time on unfinished tags; the newline flushes its text.
    collector.feed(html.replace("<![", "<!") + "\n")
    text = without_padding("".join(collector.pieces))
    return "\n".join(filter(None, (" ".join(line.split()) for line in text.split("\n"))))


class _Element(NamedTuple):
    tag: str = ""
    hidden: bool = False  # with all that is in it
    zero_font: bool = False  # layouts set this on a container, and a real size inside it
    link: str | None = None


class _TextCollector(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._open = [_Element()]
        self._open_tags: Counter[str] = Counter()
        self._hidden_selectors: set[str] = set()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        last = self._open[-1].tag
        if last == tag in _OPTIONAL_END_TAG or (last == "p" and tag in _BLOCKS - _NO_END_TAG):
            self.handle_endtag(last)
        self._separate(tag)
        if tag in _NO_END_TAG:
            return
        parent, named = self._open[-1], {name: value or "" for name, value in attrs}
        style = _declarations(named.get("style", ""))
        marks = [f"#{named.get('id')}", *(f".{c}" for c in named.get("class", "").split())]
        selectors = [*marks, *(tag + mark for mark in marks)]
        hidden = parent.hidden or tag in _NEVER_SHOWN or "hidden" in named or _hides(style)
        hidden = hidden or not self._hidden_selectors.isdisjoint(selectors)
        size = style.get("font-size")
        zero_font = parent.zero_font if size is None else bool(_ZERO.fullmatch(size))
        link = named.get("href") if tag == "a" and not hidden else None
        self._open.append(_Element(tag, hidden, zero_font, link))
        self._open_tags[tag] += 1

    def handle_endtag(self, tag: str) -> None:
        while self._open_tags[tag]:
            closed = self._open.pop()
            self._open_tags[closed.tag] -= 1
            if closed.link:
                self.pieces.append(f" <{closed.link}>")
            if closed.tag == tag:
                break
        self._separate(tag)

    def handle_data(self, data: str) -> None:
        element = self._open[-1]
        if element.tag == "style":
            self._read_style_sheet(data)
        elif not element.hidden and not element.zero_font:
            self.pieces.append(re.sub(r"\s+", " ", data))

    def _read_style_sheet(self, css: str) -> None:
        """Note the classes and ids that it hides. Rules under ``@media`` hide on some screens."""
        depth, selectors = 0, ""
        for text, brace in re.findall(r"([^{}]*)([{}]|$)", _CSS_COMMENT.sub(" ", css)):
            if brace == "{":
                depth, selectors = depth + 1, text.rpartition(";")[2]  # after any `@import ...;`
            elif brace == "}":
                if depth == 1 and _hides(_declarations(text)):
                    for selector in map(str.strip, selectors.split(",")):
                        self._hidden_selectors.add(_TAG.sub(lambda tag: tag[0].lower(), selector))
                depth -= 1

    def _separate(self, tag: str) -> None:
        if tag in _BLOCKS or tag in _HEADINGS:
            self.pieces.append("\n")
        elif tag in _CELLS:
            self.pieces.append(" ")


def _declarations(css: str) -> dict[str, str]:
    pairs = (each.partition(":") for each in css.lower().replace("!important", "").split(";"))
    return {name.strip(): value.strip() for name, _, value in pairs}


def _hides(style: dict[str, str]) -> bool:
    def is_zero(name: str) -> bool:
        return bool(_ZERO.fullmatch(style.get(name, "")))

    is_clipped = any(map(is_zero, ("height", "max-height", "width", "max-width")))
    return (
        style.get("display") == "none"
        or style.get("visibility") == "hidden"
        or style.get("color") == "transparent"
        or is_zero("opacity")
        or (is_clipped and style.get("overflow") == "hidden")
    )
