"""Counts completed triggers inside a server, and reports them when asked on standard input."""

import json
import sys
import threading
import time
from array import array

from .measure import memory, percentiles

_SAMPLES = 50_000


class Recorder:
    def __init__(self):
        self.completed = self._reached = 0
        self._latencies = array("d", bytes(8 * _SAMPLES))  # a ring, so that memory stays level

    def reached(self, message):
        """The load generator wrote its monotonic clock into the message as it sent it."""
        sent = float(message["attributes"]["sent"])
        self._latencies[self._reached % _SAMPLES] = time.monotonic() - sent
        self._reached += 1

    def listen(self):
        threading.Thread(target=self._answer, daemon=True).start()

    def _answer(self):
        for _ in sys.stdin:
            report = {"completed": self.completed, "at": time.monotonic()}
            report |= {"now": memory(), "peak": memory("VmHWM")}
            report |= percentiles(self._latencies[: self._reached] or [0])
            self._reached = 0
            print(json.dumps(report), flush=True)


recorder = Recorder()
