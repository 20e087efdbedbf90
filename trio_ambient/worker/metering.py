"""Connects the model loop's meter to the run that it is part of."""

from collections.abc import Sequence

from ..errors import Defer
from ..queue.flow import Flow
from ..queue.scheduler import budgets_of
from ..run.run import current_run
from ..usage import Budget, Usage


class BudgetSpent(Defer):
    """Defers a run until its budgets have something left."""


class RunMeter:
    """One ``Meter`` serves all of an ambient agent's runs: each call is for the current one."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow

    @property
    def budgets(self) -> Sequence[Budget]:
        return [budget for _, budget in budgets_of(self._flow, current_run().tenant)]

    async def check(self) -> None:
        attempt = current_run()._attempt
        if self.budgets and (seconds := await attempt.consumer.wait_for_budget(attempt)) > 0:
            raise BudgetSpent(seconds)

    def record(self, usage: Usage) -> None:
        attempt = current_run()._attempt
        attempt.consumer.spend(attempt, usage)
