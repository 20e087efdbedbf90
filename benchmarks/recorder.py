"""Counts completed triggers inside a server, and reports them when asked on standard input."""

import gc
import json
import os
import sys
import threading
import time
from array import array
from pathlib import Path

from .measure import memory, percentiles

_SAMPLES = 50_000


class Recorder:
    def __init__(self):
        self.completed = self._reached = 0
        self._latencies = array("d", bytes(8 * _SAMPLES))  # a ring, so that memory stays level
        self._collecting_since = self._longest_collection = 0.0

    def reached(self, message):
        """The load generator wrote its monotonic clock into the message as it sent it."""
        sent = float(message["attributes"]["sent"])
        self._latencies[self._reached % _SAMPLES] = time.monotonic() - sent
        self._reached += 1

    def listen(self):
        gc.callbacks.append(self._time_collection)
        threading.Thread(target=self._answer, daemon=True).start()

    def _time_collection(self, phase, info):
        if phase == "start":
            self._collecting_since = time.thread_time()
        else:
            took = time.thread_time() - self._collecting_since
            self._longest_collection = max(self._longest_collection, took)

    def _answer(self):
        for _ in sys.stdin:
            report = {"completed": self.completed, "at": time.monotonic()}
            report |= {"now": memory(), "peak": memory("VmHWM")}
            report |= {"cpu": time.process_time(), "kept_waiting": _kept_waiting()}
            report |= {"longest_gc": self._longest_collection}
            report |= percentiles(self._latencies[: self._reached] or [0])
            self._reached = self._longest_collection = 0
            print(json.dumps(report), flush=True)


def _kept_waiting():
    """Seconds for which another process, or the machine's host, has had the server's core."""
    behind_others = int(Path("/proc/self/schedstat").read_text().split()[1]) / 1e9
    core = Path("/proc/stat").read_text().splitlines()[1 + min(os.sched_getaffinity(0))]
    return behind_others + int(core.split()[8]) / os.sysconf("SC_CLK_TCK")


recorder = Recorder()
