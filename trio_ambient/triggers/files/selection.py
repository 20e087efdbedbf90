"""Which paths a watch cares about. Paths are relative to its folder, with ``/`` between parts."""

import fnmatch
import re
from collections.abc import Iterable, Sequence

TEMPORARY_NAMES = (
    *("*.tmp", "*.temp", ".DS_Store"),
    # Editors: Emacs, Vim, Kate, JetBrains, GNOME, Microsoft Office, LibreOffice
    *("*~", ".#*", "#*#", ".*.sw[a-px]", "*.kate-swp", "*___jb_tmp___", "*___jb_old___"),
    *(".goutputstream-*", "~$*", ".~lock.*#"),
    # Downloads under way
    *("*.crdownload", "*.crswap", "*.part", "*.partial", "*.download", "*.opdownload"),
    *(".com.google.Chrome.*", ".org.chromium.Chromium.*"),
)


class Selection:
    def __init__(self, pattern: str, ignore: Iterable[str], ignore_temporary: bool) -> None:
        ignored = [ignore] if isinstance(ignore, str) else list(ignore)
        if ignore_temporary:
            # Whoever asks for `*.tmp` does not want it ignored.
            ignored += [name for name in TEMPORARY_NAMES if not fnmatch.fnmatchcase(pattern, name)]
        self._wanted = _Globs([pattern])
        self._ignored = _Globs(ignored)

    def ignores(self, path: str) -> bool:
        return self._ignored.match(path)

    def wants(self, path: str) -> bool:
        return self._wanted.match(path) and not self._ignored.match(path)


class _Globs:
    """As in .gitignore: with no ``/``, a name at any depth; with one, a path from the top."""

    def __init__(self, globs: Iterable[str]) -> None:
        names, self._paths = [], []
        for glob in globs:
            if not isinstance(glob, str) or not glob.strip("/"):
                raise ValueError(f"a pattern must be a non-empty str such as '*.md', got {glob!r}")
            if "/" in glob.rstrip("/"):
                self._paths.append([part for part in glob.split("/") if part not in ("", ".")])
            else:
                names.append(fnmatch.translate(glob.rstrip("/")))
        self._names = re.compile("|".join(names) or "(?!)")

    def match(self, path: str) -> bool:
        parts = path.split("/")
        return bool(self._names.match(parts[-1])) or any(_fits(parts, g) for g in self._paths)


def _fits(parts: Sequence[str], globs: Sequence[str]) -> bool:
    if not globs:
        return not parts
    if globs[0] == "**":
        return any(_fits(parts[skip:], globs[1:]) for skip in range(len(parts) + 1))
    return bool(parts) and fnmatch.fnmatchcase(parts[0], globs[0]) and _fits(parts[1:], globs[1:])
