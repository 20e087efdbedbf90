"""The native form: events to JSON trees and back. The other dialects override its steps."""

import base64
from collections.abc import Callable
from typing import Any, ClassVar

from ..event import Event
from ..value import Value
from . import leaves
from .classes import Tree, class_reader, class_writer
from .hooks import Hook, hook_finders
from .leaves import LAST_MILLI, SECONDS_BELOW, wrong_type


class Codec:
    """Both directions check every type, so that whatever was written can be read."""

    bytes_alphabet: ClassVar[bytes] = b"+/"

    def __init__(self) -> None:
        self._writer_of, self._reader_of = hook_finders(self.writer, self.reader, self.write_bytes)
        self._write_event: Callable[[Event], Tree] = self._writer_of(Event)
        self._read_event: Callable[[Any], Event] = self._reader_of(Event)

    def write(self, event: Event) -> Tree:
        return self._write_event(event)

    def read(self, tree: Any) -> Event:
        return self._read_event(tree)

    def write_time(self, value: Any) -> float:
        if type(value) is int and SECONDS_BELOW <= value <= LAST_MILLI:
            return value
        millis = leaves.millis(leaves.integer(value))
        # The reader takes a small number for seconds, so give it seconds.
        return millis / 1000 if millis and millis < SECONDS_BELOW else millis

    def read_time(self, value: Any) -> int:
        """Seconds or milliseconds, told apart by their size."""
        if type(value) is int and SECONDS_BELOW <= value <= LAST_MILLI:
            return value
        return leaves.millis(value, 1000 if leaves.number(value) < SECONDS_BELOW else 1)

    def write_bytes(self, value: Any) -> str:
        if not isinstance(value, bytes):
            raise wrong_type(value, "bytes")
        return base64.b64encode(value, self.bytes_alphabet).decode()

    def writer(self, cls: type[Value]) -> Hook:
        """The hook that turns a ``cls`` into a tree."""
        return class_writer(
            cls, lambda f: self.write_time if "millis" in f.metadata else self._writer_of(f.type)
        )

    def reader(self, cls: type[Value]) -> Hook:
        """The hook that turns a tree into a ``cls``."""
        return class_reader(
            cls, lambda f: self.read_time if "millis" in f.metadata else self._reader_of(f.type)
        )
