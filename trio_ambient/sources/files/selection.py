"""Which paths a watch cares about. Paths are relative to its folder, with ``/`` between parts."""

from collections.abc import Iterable

from .globs import Globs, expand_braces
from .temporary import temporary_names


class Selection:
    def __init__(
        self, pattern: str, ignore: Iterable[str], *, ignore_temporary: bool, case_sensitive: bool
    ) -> None:
        self.ignore_temporary = ignore_temporary
        self._wanted = Globs([pattern], case_sensitive=case_sensitive)
        ignored = [ignore] if isinstance(ignore, str) else ignore
        self._ignored = Globs(ignored, case_sensitive=case_sensitive)
        # Whoever asks for `*.tmp` does not want it ignored.
        asked_for = {part for glob in expand_braces(pattern) for part in glob.split("/")}
        self._temporary = temporary_names(asked_for)

    def ignores(self, path: str) -> bool:
        if self.ignore_temporary and self._temporary.match(path.rpartition("/")[2]):
            return True
        return self._ignored.match(path)

    def wants(self, path: str) -> bool:
        return self._wanted.match(path) and not self.ignores(path)
