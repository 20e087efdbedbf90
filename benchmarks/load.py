"""A server on one core and wrk on another, on loopback."""

import json
import os
import re
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from tests.postgres import free_port

from .measure import ROOT, apart, command_for, environment_for
from .paced import send_at_rate
from .servers import PATH

_CORES = sorted(os.sched_getaffinity(0))


class Server:
    def __init__(self, process, port):
        self._process, self._port = process, port

    def report(self):
        print(file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def load(self, seconds, connections=32):
        """What the server completed meanwhile, with the number of replies and of refusals."""
        wrk = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=10s"]
        wrk += ["-s", Path(__file__).with_name("post.lua"), f"http://127.0.0.1:{self._port}{PATH}"]
        before = self.report()
        began = time.monotonic()
        printed = subprocess.check_output(["taskset", "-c", str(_CORES[-1]), *wrk], text=True)
        after = self.report()
        completed = after["completed"] - before["completed"]
        refused = re.search(r"Non-2xx or 3xx responses: (\d+)", printed)
        return after | {
            "rate": completed / (after["at"] - began),
            "cpu": 1e6 * (after["cpu"] - before["cpu"]) / max(completed, 1),
            "replies": int(re.search(r"(\d+) requests in", printed)[1]),
            "refused": int(refused[1]) if refused else 0,
        }

    def load_at(self, rate, seconds):
        """The server's report on `rate` requests a second, however fast it answers."""
        before = self.report()
        sent = apart(send_at_rate, self._port, rate, seconds, _CORES[-1])["sent"]
        time.sleep(0.2)  # a reply means only that its trigger is queued
        after = self.report()
        ran = after["completed"] - before["completed"]
        assert ran == sent, f"{sent} requests were sent, and {ran} ran"
        return after | {"kept_waiting": after["kept_waiting"] - before["kept_waiting"]}


@contextmanager
def serving(fn, *arguments, quiet=False, checkout=None):
    port = free_port()
    command = ["taskset", "-c", str(_CORES[0]), *command_for(fn, port, *arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    errors = subprocess.DEVNULL if quiet else None
    with subprocess.Popen(
        command, cwd=ROOT, env=environment_for(checkout), stderr=errors, **pipes
    ) as process:
        try:
            _wait_for(port, process)
            yield Server(process, port)
        finally:
            process.kill()


def _wait_for(port, process):
    for _ in range(600):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        if process.poll() is not None:
            break
        time.sleep(0.1)
    raise RuntimeError("the server did not start")
