"""What the process holds: descriptors, listening ports and busy threads."""

import os
import socket
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from . import trio_internals


class Descriptor(NamedTuple):
    number: int
    inode: int  # numbers are reused, so one alone does not identify what is open
    is_socket: bool


class ListeningSocket(NamedTuple):
    family: socket.AddressFamily
    address: Any


def open_descriptors() -> set[Descriptor]:
    found = set()
    for number in map(int, os.listdir("/dev/fd")):  # noqa: PTH208 - the names are all we need
        with suppress(OSError):  # the listing's own descriptor is closed by now
            status = os.fstat(number)
            found.add(Descriptor(number, status.st_ino, stat.S_ISSOCK(status.st_mode)))
    return found


def busy_threads() -> set[threading.Thread]:
    return set(threading.enumerate()) - trio_internals.idle_worker_threads()


def listeners_among(descriptors: set[Descriptor]) -> list[ListeningSocket]:
    found = []
    for descriptor in descriptors:
        if descriptor.is_socket:
            with suppress(OSError), _borrow_socket(descriptor) as sock:
                is_tcp = sock.family in (socket.AF_INET, socket.AF_INET6)
                if is_tcp and sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    found.append(ListeningSocket(sock.family, sock.getsockname()))
    return found


def can_bind(listener: ListeningSocket) -> bool:
    try:
        socket.create_server(listener.address, family=listener.family).close()
    except OSError:
        return False
    return True


class Holdings:
    """What the process held at one moment, to compare with later."""

    def __init__(self) -> None:
        self._descriptors = open_descriptors()
        self._threads = busy_threads()

    def leaks(self, grace: float) -> list[str]:
        """Describe whatever is new and still there after ``grace`` real seconds."""
        deadline = time.monotonic() + grace
        while True:
            descriptors = open_descriptors() - self._descriptors
            threads = busy_threads() - self._threads
            if not (descriptors or threads) or time.monotonic() >= deadline:
                return [
                    *(f"leaked descriptor {d.number}: {_describe(d)}" for d in sorted(descriptors)),
                    *(f"leaked thread {thread.name!r}" for thread in threads),
                ]
            time.sleep(0.001)


@contextmanager
def _borrow_socket(descriptor: Descriptor) -> Iterator[socket.socket]:
    sock = socket.socket(fileno=descriptor.number)
    try:
        yield sock
    finally:
        sock.detach()


def _describe(descriptor: Descriptor) -> str:
    with suppress(OSError):
        if not descriptor.is_socket:
            return str(Path(f"/dev/fd/{descriptor.number}").readlink())
        with _borrow_socket(descriptor) as sock:
            return f"socket at {sock.getsockname()!r}"
    return f"inode {descriptor.inode}"
