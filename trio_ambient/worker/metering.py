"""Connects the model loop's meter to the run that it is part of."""

from collections.abc import Sequence

from ..errors import Defer
from ..queue.flow import Flow
from ..queue.scheduler import budgets_of
from ..run.parts import current_part
from ..run.run import current_run
from ..run.waits import Wait
from ..usage import Budget, Usage


class BudgetSpent(Defer):
    """Defers a run that is inside a step, where it cannot wait, until its budgets allow more."""


class RunMeter:
    """One ``Meter`` serves all of an ambient agent's runs: each call is for the current one."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow

    @property
    def budgets(self) -> Sequence[Budget]:
        return [budget for _, budget in budgets_of(self._flow, current_run().tenant)]

    async def check(self) -> None:
        run = current_run()
        attempt = run._attempt
        if run._search is not None and not _is_in_step():
            await run._search.stop_here()
        while self.budgets and (seconds := await attempt.consumer.wait_for_budget(attempt)) > 0:
            if _is_in_step():
                raise BudgetSpent(seconds)
            await run._waits.wait_unrecorded(Wait("budget", attempt.consumer.now() + seconds))

    def record(self, usage: Usage) -> None:
        attempt = current_run()._attempt
        attempt.consumer.spend(attempt, usage)


def _is_in_step() -> bool:
    return (part := current_part()) is not None and part.step_id is not None
