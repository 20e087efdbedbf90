"""A loopback proxy in front of PostgreSQL, whose connections can be made to go silent."""

from contextlib import suppress
from functools import partial

import trio


class Proxy:
    """The next connection that sends `silence_on` stays open, and forwards nothing more.

    The next that sends `cut_on` is closed in place of the reply to its next COMMIT. The next that
    carries `freeze_on`, either way, stops being read there, as if its process were stopped.
    """

    def __init__(self, cluster):
        self._cluster, self._silent, self._clients = cluster, set(), set()
        self.silence_on, self.silenced = None, trio.Event()
        self.cut_on = self.freeze_on = self._to_cut = None
        self.cuts, self.frozen = 0, trio.Event()
        self.is_refusing = False

    async def start(self, nursery, url):
        [listener] = await nursery.start(partial(trio.serve_tcp, self._relay, 0, host="127.0.0.1"))
        port = listener.socket.getsockname()[1]
        return url.replace(f":{self._cluster.port}/", f":{port}/") + "?sslmode=disable"

    def silence_all(self):
        self._silent |= self._clients

    async def _relay(self, client):
        if self.is_refusing:
            return
        self._clients.add(client)
        async with await trio.open_tcp_stream("127.0.0.1", self._cluster.port) as server:
            async with trio.open_nursery() as both:
                both.start_soon(self._copy, client, client, server)
                both.start_soon(self._copy, client, server, client)

    async def _copy(self, client, source, target):
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            async for data in source:
                if source is client and self.silence_on and self.silence_on in data:
                    self.silence_on = None
                    self._silent.add(client)
                    self.silenced.set()
                if source is client and self.cut_on and self.cut_on in data:
                    self.cut_on, self._to_cut = None, client
                if target is self._to_cut and b"COMMIT" in data:
                    self._to_cut, self.cuts = None, self.cuts + 1
                    break
                if self.freeze_on and self.freeze_on in data:
                    self.freeze_on = None
                    self.frozen.set()
                    await trio.sleep_forever()
                if client not in self._silent:
                    await target.send_all(data)
        if client not in self._silent:
            await target.aclose()
