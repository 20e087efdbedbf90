"""The commands that serve until a signal: ``run``, which loads a user's file, and ``console``."""

import importlib.util
import inspect
import logging
import os
import signal
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path

import attrs
import click
import trio

from .._nursery import open_plain_nursery
from ..ambient import AmbientAgent, drain_all
from ..errors import AmbientError
from ..stores import Store, open_store
from .report import Report
from .store_command import store_option
from .terminal import SafeFormatter, failure, json_option

_CANCELLED_EXIT_CODE = 130
_PRINT_SECONDS = 2.0
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_EXPECTED = (
    "an AmbientAgent, a list of them, or a function that returns an async context manager "
    "giving one of those"
)
_DEFAULT_PORT = 8081
_PORT = click.IntRange(0, 65535)


@click.command()
@click.argument("target", metavar="FILE[:NAME]")
@json_option
@click.option(
    "--drain-timeout",
    type=click.FloatRange(min=0),
    default=30.0,
    show_default=True,
    help="Seconds that work gets to finish after the first signal.",
)
@click.option(
    "--console", "with_console", is_flag=True, help="Also serve the console, on loopback."
)
@click.option("--console-port", type=_PORT, help="Its port. Implies --console.  [default: 8081]")
@click.option("-v", "--verbose", is_flag=True, help="Log more, and show set-up tracebacks.")
def run(
    target: str,
    as_json: bool,
    drain_timeout: float,
    with_console: bool,
    console_port: int | None,
    verbose: bool,
) -> None:
    """Run the ambient agents that FILE defines as NAME (default: app).

    The first SIGINT or SIGTERM drains. The second cancels.
    """
    if with_console and console_port is None:
        console_port = _DEFAULT_PORT
    script, name = _split_target(target)
    try:
        app = _load(script, name)
        _log_to_stderr(verbose)  # after loading, so that the file's own logging set-up wins
        finished = trio.run(_Service(Report(as_json), drain_timeout, console_port).serve, app)
    except BrokenPipeError:
        raise  # whoever read our output has left; click exits quietly
    except Exception as error:
        if verbose:
            raise
        raise failure(error, script) from error
    if not finished:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)  # unlike a handler, this lasts until the very end
        raise SystemExit(_CANCELLED_EXIT_CODE)


def _log_to_stderr(verbose: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(SafeFormatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    if verbose:
        logging.getLogger("trio_ambient").setLevel(logging.INFO)


@attrs.define
class _Service:
    _report: Report
    _drain_timeout: float
    _console_port: int | None
    _running: list[AmbientAgent] = attrs.Factory(list)
    _serving: trio.CancelScope = attrs.Factory(trio.CancelScope)
    _cancelled: bool = False

    async def serve(self, app: object) -> bool:
        """False if a signal cancelled it."""
        for number in _SIGNALS:
            # On its way out Trio hands each unread signal to the handler that it found. Ours keeps
            # a third signal from changing the exit code. SIG_IGN would pass to child processes.
            signal.signal(number, lambda *_: None)
        with trio.open_signal_receiver(*_SIGNALS) as signals:
            async with open_plain_nursery() as nursery:
                nursery.start_soon(self._handle_signals, signals, nursery)
                async with _open_agents(app) as agents:
                    # The console is outside `_serving`, so that it can show a run that ignores
                    # its cancel for as long as that run keeps the process alive.
                    async with self._console(agents) as url:
                        with self._serving:
                            await self._run_all(agents, url)
                    self._running = []
                    if self._cancelled:
                        nursery.cancel_scope.cancel()
                nursery.cancel_scope.cancel()
        return not self._cancelled

    @asynccontextmanager
    async def _console(self, agents: list[AmbientAgent]) -> AsyncIterator[str | None]:
        """It is up before the agents start, and until their last run has ended."""
        if self._console_port is None:
            yield None
            return
        async with open_plain_nursery() as nursery:
            yield await _start_console(nursery, agents, self._console_port)
            nursery.cancel_scope.cancel()

    async def _run_all(self, agents: list[AmbientAgent], console_url: str | None) -> None:
        async with open_plain_nursery() as nursery:
            outputs = [agent.take_output() for agent in agents]
            for agent in agents:
                await nursery.start(agent.run, name=f"ambient agent {agent.name}")
            self._running = agents
            for agent, channel in zip(agents, outputs, strict=True):
                await self._report.started(agent)
                nursery.start_soon(self._report.follow, channel)
            if console_url is not None:
                await self._report.note("console", _announcement(console_url), url=console_url)
        for agent in agents:
            counts = attrs.asdict(agent.statistics())
            text = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
            await self._report.note("stopped", f"stopped: {text or 'no triggers'}", **counts)

    async def _handle_signals(self, signals: AsyncIterator[int], nursery: trio.Nursery) -> None:
        await anext(signals)
        if self._running:  # during start-up there is nothing to wait for
            nursery.start_soon(drain_all, self._running, self._drain_timeout)
            # The agents end by their own deadline. This later one ends the command if printing is
            # stuck on a pipe that nobody reads.
            self._serving.deadline = trio.current_time() + self._drain_timeout + _PRINT_SECONDS
            text = f"draining for up to {self._drain_timeout:g} s; signal again to cancel"
            nursery.start_soon(self._report.note, "draining", text)
            await anext(signals)
        self._cancelled = True
        (self._serving if self._running else nursery.cancel_scope).cancel()


def _split_target(target: str) -> tuple[Path, str]:
    file, _, name = target.rpartition(":")
    if not file or not name.isidentifier():
        file, name = target, "app"
    return Path(file).resolve(), name


def _load(script: Path, name: str) -> object:
    if not script.is_file():
        raise AmbientError("cli.no_file", f"there is no file {script}")
    loader = SourceFileLoader("__ambient__", str(script))
    spec = importlib.util.spec_from_file_location(loader.name, script, loader=loader)
    assert spec is not None
    module = sys.modules[loader.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(script.parent))  # as `python FILE` does
    loader.exec_module(module)
    if not hasattr(module, name):
        raise AmbientError("cli.no_app", f"{script.name} must define {name!r} as {_EXPECTED}")
    return getattr(module, name)


@asynccontextmanager
async def _open_agents(app: object) -> AsyncIterator[list[AmbientAgent]]:
    if inspect.isasyncgenfunction(app) or inspect.iscoroutinefunction(app):
        raise AmbientError(
            "cli.bad_app", f"{app.__name__} must yield, under @contextlib.asynccontextmanager"
        )
    manager = app() if callable(app) else app
    if not isinstance(manager, AbstractAsyncContextManager):
        manager = nullcontext(manager)
    async with manager as found:
        agents = list(found) if isinstance(found, list | tuple) else [found]
        if not agents or not all(isinstance(agent, AmbientAgent) for agent in agents):
            raise AmbientError("cli.bad_app", f"expected {_EXPECTED}, not {type(found).__name__}")
        yield agents


@click.command()
@store_option
@click.option(
    "--port", type=_PORT, default=_DEFAULT_PORT, show_default=True, help="0 takes a free one."
)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--prefix", default="", help="The path under which a proxy shows it, such as /ops.")
@click.option("--read-only", is_flag=True, help="Refuse every change.")
def console(location: str, port: int, host: str, prefix: str, read_only: bool) -> None:
    """Serve the console for a store, until SIGINT or SIGTERM.

    Any host but loopback needs a token in TRIO_AMBIENT_CONSOLE_TOKEN.
    """

    async def serve() -> None:
        async with open_store(location, create=False) as store, open_plain_nursery() as nursery:
            with trio.open_signal_receiver(*_SIGNALS) as signals:
                url = await _start_console(nursery, (), port, host, prefix, store, read_only)
                click.echo(_announcement(url))
                await anext(signals)
            nursery.cancel_scope.cancel()

    try:
        trio.run(serve)
    except (AmbientError, ImportError, ValueError) as error:
        raise failure(error) from error


async def _start_console(
    nursery: trio.Nursery,
    ambients: Sequence[AmbientAgent],
    port: int,
    host: str = "127.0.0.1",
    prefix: str = "",
    store: Store | None = None,
    read_only: bool = False,
) -> str:
    """Gives its address. It serves until ``nursery`` is cancelled."""
    from ..console import Console

    token = os.environ.get("TRIO_AMBIENT_CONSOLE_TOKEN") or None
    app = Console(ambients, store=store, token=token, read_only=read_only)
    url: str = await nursery.start(
        partial(app.serve, port, host=host, prefix=prefix), name="console"
    )
    return url


def _announcement(url: str) -> str:
    return f"the console is at {url}"
