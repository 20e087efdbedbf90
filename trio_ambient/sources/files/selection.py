"""Which paths a watch reports: those that match its pattern, and are not ignored or temporary.

Paths are relative to the watched folder, with ``/`` between their parts.
"""

import fnmatch
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable
from itertools import accumulate
from typing import Any, NamedTuple

import bracex
from wcmatch import glob

_TEMPORARY_GLOBS = (
    *("*.tmp", "*.temp"),
    # Editors: Emacs, Vim, Kate, JetBrains, GNOME
    *("*~", ".#*", "#*#", ".*.sw[a-px]", "*.kate-swp", "*___jb_tmp___", "*___jb_old___"),
    ".goutputstream-*",
    # Locks and saves under way: Microsoft Office, LibreOffice, Access, InDesign, AutoCAD, macOS
    *("~$*", ".~lock.*#", "*.laccdb", "*.idlk", "*.dwl", "*.dwl2", "*.sb-????????-??????"),
    # Downloads: browsers, aria2, torrent clients, yt-dlp, gsutil, AzCopy
    *("*.crdownload", "*.crswap", "*.part", "*.partial", "*.download", "*.opdownload"),
    *(".com.google.Chrome.*", ".org.chromium.Chromium.*", "*.aria2", "*.!qB", "*.!ut"),
    *("*.ytdl", "*.part-Frag*", "*.gstmp", ".azDownload-*"),
    # Uploads: WinSCP, Pure-FTPd, ProFTPD, Hadoop, rsync
    *("*.filepart", ".pureftpd-upload.*", ".in.*.", "*._COPYING_", ".rsync-partial"),
    # Sync: Syncthing, Resilio, Dropbox, Google Drive, Nextcloud, iCloud, FreeFileSync
    *(".stfolder", ".stversions", "*.!sync", ".dropbox", ".dropbox.cache", ".tmp.drive*"),
    *(".*.~*", ".sync_*.db*", ".*.icloud", "*.ffs_tmp", "*.ffs_lock", "*.ffs_db"),
    # macOS
    *(".DS_Store", "._*", ".AppleDouble", "__MACOSX", "Icon\r", ".localized", ".fseventsd"),
    *(".Spotlight-V100", ".TemporaryItems", ".Trashes", ".DocumentRevisions-V100"),
    # Windows
    *("Thumbs.db", "desktop.ini", "*:Zone.Identifier", "$RECYCLE.BIN", "System Volume Information"),
    # Linux and file servers: the bin, files deleted while open, Synology's thumbnails and bin
    *(".Trash-*", ".nfs????????*", ".fuse_hidden*", ".smbdelete*", "@eaDir", "#recycle"),
    # A Kubernetes volume keeps the real files here, and shows them through links
    *("..data", "..data_tmp", "..????_??_??_*"),
)

# rsync writes to a dot, the name, a dot and six random letters or digits. Six lower-case letters
# may be a word, as in `.env.sample`, so those count only after an extension.
_RSYNC = r"\..+\.(?-i:(?![a-z]{6})[A-Za-z0-9]{6})\Z|\..+\.\w{1,4}\.[a-z]{6}\Z"

_PATTERNS = (*map(fnmatch.translate, _TEMPORARY_GLOBS), _RSYNC)

# A shell takes `{jpg, png}`, `*.{jpg}` and `{jpg,png` literally, so files would be missed.
_MISTYPED_LIST = re.compile(r"(?<!\[)\{[^}]*,( |[^}]*$)|\.\{\w+\}$")


class Selection:
    def __init__(
        self, pattern: str, ignore: Iterable[str], ignore_temporary: bool, case_sensitive: bool
    ) -> None:
        ignore = [ignore] if isinstance(ignore, str) else list(ignore)
        self.arguments: list[Any] = [pattern, ignore, ignore_temporary, case_sensitive]
        self.ignore_temporary = ignore_temporary
        self._wanted = _compile([pattern], case_sensitive)
        self._ignored = _compile(ignore, case_sensitive)
        # Whoever asks for `*.tmp` does not want it ignored.
        asked_for = {part for each in bracex.expand(pattern) for part in each.split("/")}
        self._temporary = _temporary_names(asked_for)

    def ignores(self, path: str) -> bool:
        if self.ignore_temporary and self._temporary.match(path.rpartition("/")[2]):
            return True
        return self._ignored(path)

    def wants(self, path: str) -> bool:
        return self._wanted(path) and not self.ignores(path)

    def covers(self, path: str) -> bool:
        """Whether a scan would find it: it is wanted, and in no ignored folder."""
        folders = accumulate(path.split("/")[:-1], "{}/{}".format)
        return self.wants(path) and not any(map(self.ignores, folders))


def _compile(patterns: Iterable[str], case_sensitive: bool) -> Callable[[str], bool]:
    """As in .gitignore: with no ``/``, a name at any depth; with one, a path from the top."""
    flags = glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE | glob.FORCEUNIX
    flags |= glob.CASE if case_sensitive else glob.IGNORECASE
    matchers = []
    for pattern in patterns:
        if not isinstance(pattern, str) or not pattern.strip("/"):
            raise ValueError(f"a pattern must be a non-empty str such as '*.md', got {pattern!r}")
        if _MISTYPED_LIST.search(pattern):
            raise ValueError(f"{pattern!r} has a malformed list; write it like '*.{{jpg,png}}'")
        any_depth = 0 if pattern.startswith(("/", "./")) else glob.MATCHBASE
        relative = _composed(pattern).removeprefix("./").strip("/")
        matchers.append(glob.compile(relative, flags=flags | any_depth))
    return lambda path: any(matcher.match(_composed(path)) for matcher in matchers)


def _composed(text: str) -> str:
    """macOS stores "é" as a letter and an accent, while a keyboard types one character."""
    return unicodedata.normalize("NFC", text)


def _temporary_names(asked_for: Collection[str]) -> re.Pattern[str]:
    """Matches a temporary name in any case, apart from the kinds that ``asked_for`` has."""
    kept = [p for p in _PATTERNS if not any(re.match(p, name, re.I) for name in asked_for)]
    return re.compile("|".join(kept), re.I)


class Download(NamedTuple):
    """A download whose file already has its final name."""

    marker: str  # a file that exists until the download ends
    targets: set[str]
    only_if_empty: bool


def download_marked_by(path: str) -> Download | None:
    """aria2 fills the file in place. Firefox leaves it empty, and fills a ``.part`` beside it."""
    if path.endswith(".aria2"):
        return Download(path, {path.removesuffix(".aria2")}, only_if_empty=False)
    if path.endswith(".part"):
        # For `a.pdf`, Firefox writes `a.pdf.part` or `a.<8 random characters>.pdf.part`.
        target = path.removesuffix(".part")
        without_random = re.sub(r"\.[\w-]{8}(?=\.[^/]+$)", "", target, count=1)
        return Download(path, {target, without_random}, only_if_empty=True)
    return None
