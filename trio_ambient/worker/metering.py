"""Connects the model loop's meter to the run that it is part of, and to that run's budgets."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import trio

from ..errors import Defer
from ..queue.budgets import Account, accounts_of, budgets_in
from ..queue.flow import Flow
from ..queue.journal import STARTED
from ..run.follow_ups import without_slot
from ..run.parts import current_part
from ..run.run import Run, current_run
from ..run.waits import LINGER_SECONDS, Wait
from ..usage import Budget, Usage


class BudgetSpent(Defer):
    """Defers a run that is inside a step, where it cannot be unloaded, until its budgets allow."""


class RunMeter:
    """One ``Meter`` serves all of an ambient agent's runs: each call is for the current one."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._steps_that_asked: WeakKeyDictionary[Run, set[str]] = WeakKeyDictionary()
        self._lines: WeakValueDictionary[str | None, trio.Lock] = WeakValueDictionary()  # by tenant

    @property
    def budgets(self) -> Sequence[Budget]:
        return [account.budget for account in accounts_of(self._flow, current_run().tenant)]

    async def check(self, *, can_resume: bool = True) -> None:
        run, part = current_run(), current_part()
        consumer, step_id = run._attempt.consumer, None if part is None else part.step_id
        if run._search is not None and step_id is None:
            await run._search.stop_here()
        accounts = accounts_of(self._flow, run.tenant)
        accounts = [account._replace(only_requests=not can_resume) for account in accounts]
        while accounts and (seconds := await self._admit_soon(run, accounts)):
            if can_resume and step_id is None:
                await run._waits.wait_unrecorded(Wait("budget", consumer.now() + seconds))
            elif can_resume and seconds > LINGER_SECONDS and self._may_start_over(run, step_id):
                raise BudgetSpent(seconds)
            else:
                async with without_slot(run):
                    await trio.sleep(seconds)
        if accounts and step_id is not None:
            self._steps_that_asked.setdefault(run, set()).add(step_id)

    def record(self, usage: Usage) -> None:
        attempt = current_run()._attempt
        attempt.consumer.spend(attempt, usage)

    async def _admit_soon(self, run: Run, accounts: Sequence[Account]) -> float:
        """``admit_request``, sitting out short waits in a line in which only the first run asks.

        Otherwise every waiting run would ask again for each request that a budget frees.
        """
        admit, host = partial(run._attempt.consumer.admit_request, accounts), run._host
        if run.tenant not in self._lines and not 0 < (seconds := await admit()) <= LINGER_SECONDS:
            return seconds
        line = self._lines.setdefault(run.tenant, trio.Lock())
        with ExitStack() as stack:
            async with without_slot(run):
                if not run._activity.has_slot:  # or it might hold the one that the first needs
                    await line.acquire()
                    stack.callback(line.release)
            while 0 < (seconds := await admit()) <= LINGER_SECONDS:
                if host.draining.is_set() and host.queue.durable:
                    break
                async with without_slot(run):
                    await trio.sleep(seconds)
            return seconds

    def _may_start_over(self, run: Run, step_id: str | None) -> bool:
        """A step that has made a request would make it again, and might never reach its end."""
        if run._search is not None or step_id in self._steps_that_asked.get(run, ()):
            return False
        return all(
            each.repeatable or each.status != STARTED for each in run._journal.entries.values()
        )


class _Spender(NamedTuple):
    name: str
    queue: object  # equal for replicas
    budgets: Sequence[Budget]


_spenders = trio.lowlevel.RunVar[tuple[_Spender, ...]]("running agents with budgets", ())


@contextmanager
def spending_from(flow: Flow, name: str, queue: object) -> Iterator[None]:
    """Refuses budgets that look like one, and are not."""
    spender = _Spender(name, queue, budgets_in(flow))
    for other in _spenders.get():
        for ours, theirs in product(spender.budgets, other.budgets):
            if ours is theirs and ours.name is None and queue != other.queue:
                raise ValueError(
                    f"{name!r} and {other.name!r} were given the same Budget, but each would spend "
                    "all of it: give it a `name` to share it, or make one for each"
                )
            if ours.name is not None and ours.name == theirs.name and ours.per != theirs.per:
                raise ValueError(
                    f"the budget {ours.name!r} has per={ours.per:g} for {name!r} and "
                    f"per={theirs.per:g} for {other.name!r}: give both the same, or another name"
                )
    _spenders.set((*_spenders.get(), spender))
    try:
        yield
    finally:
        _spenders.set(tuple(each for each in _spenders.get() if each is not spender))
