"""Match paths against glob patterns. Paths are relative, with ``/`` between their parts."""

import fnmatch
import re
import unicodedata
from collections.abc import Iterable, Sequence

MAX_ALTERNATIVES = 1000

# A bracket expression comes first, so that the brace in `[{]` is not read as one.
_TOKEN = re.compile(r"\[!?\]?[^\]]*\]|[{},]")

_Part = re.Pattern[str] | None  # None stands for `**`


class Globs:
    """As in .gitignore: with no ``/``, a name at any depth; with one, a path from the top."""

    def __init__(self, globs: Iterable[str], *, case_sensitive: bool) -> None:
        flags = re.NOFLAG if case_sensitive else re.IGNORECASE
        names = []
        self._paths: list[list[_Part]] = []
        for glob in (_composed(each) for written in globs for each in expand_braces(written)):
            if "/" in glob.rstrip("/"):
                parts = [part for part in glob.split("/") if part not in ("", ".")]
                self._paths.append([_compile_part(part, flags) for part in parts])
            else:
                names.append(fnmatch.translate(glob.rstrip("/")))
        self._names = re.compile("|".join(names) or "(?!)", flags)

    def match(self, path: str) -> bool:
        parts = _composed(path).split("/")
        return bool(self._names.match(parts[-1])) or any(_match(parts, g) for g in self._paths)


def expand_braces(glob: str) -> list[str]:
    """``*.{jpg,png}`` gives ``*.jpg`` and ``*.png``. Raises ``ValueError`` for a bad pattern."""
    if not isinstance(glob, str) or not glob.strip("/"):
        raise ValueError(f"a pattern must be a non-empty str such as '*.md', got {glob!r}")
    if re.search(r"\{\w+\.\.\w+\}", glob):
        raise ValueError(f"{glob!r} has a range in braces; write [1-3] or {{1,2,3}}")
    expanded, pending = [], [re.sub(r"\.\{(\w+)\}$", r".\1", glob)]  # `*.{jpg}` is a list of one
    while pending:
        if alternatives := _expand_one_group(candidate := pending.pop()):
            pending += alternatives
        else:
            expanded.append(candidate)
        if len(expanded) + len(pending) > MAX_ALTERNATIVES:
            raise ValueError(f"{glob!r} has over {MAX_ALTERNATIVES} alternatives")
    return expanded


def _expand_one_group(glob: str) -> list[str]:
    """Empty if there is no group. As in a shell, braces with no comma are part of the name."""
    groups: list[list[int]] = []  # for each open brace, its position and those of its commas
    for token in _TOKEN.finditer(glob):
        if token[0] == "{":
            groups.append([token.start()])
        elif token[0] == "," and groups:
            groups[-1].append(token.start())
        elif token[0] == "}" and groups and len(starts := groups.pop()) > 1:
            ends = [*starts[1:], token.start()]
            choices = {glob[start + 1 : end] for start, end in zip(starts, ends, strict=True)}
            choices |= {choice.strip() for choice in choices}  # for `{jpg, png}`
            return [glob[: starts[0]] + choice + glob[token.end() :] for choice in choices]
    if any(len(group) > 1 for group in groups):
        raise ValueError(f"{glob!r} has a brace that is not closed; write [{{] to match one")
    return []


def _composed(text: str) -> str:
    """macOS stores "é" as a letter and an accent, while a keyboard types one character."""
    return unicodedata.normalize("NFC", text)


def _compile_part(part: str, flags: re.RegexFlag) -> _Part:
    return None if part == "**" else re.compile(fnmatch.translate(part), flags)


def _match(parts: Sequence[str], globs: Sequence[_Part]) -> bool:
    if not globs:
        return not parts
    if globs[0] is None:
        return any(_match(parts[skip:], globs[1:]) for skip in range(len(parts) + 1))
    return bool(parts and globs[0].match(parts[0])) and _match(parts[1:], globs[1:])
