"""A run's meter, without a runtime."""

from contextlib import contextmanager

from trio_ambient import Defer, Usage
from trio_ambient.agents.metering import current_meter


class FakeMeter:
    """It defers once `allows` requests have been checked, until `allows` is raised."""

    def __init__(self, budgets, allows):
        self.budgets, self.allows, self.recorded = budgets, allows, []

    async def check(self, *, can_resume=True):
        if can_resume and self.allows < 1:
            raise Defer(60)
        self.allows -= 1

    def record(self, usage):
        self.recorded.append(usage)

    @property
    def total(self):
        return sum(self.recorded, Usage())


@contextmanager
def metered(*budgets, allows=1000):
    token = current_meter.set(meter := FakeMeter(budgets, allows))
    try:
        yield meter
    finally:
        current_meter.reset(token)


async def one_request_at_a_time(meter, attempt):
    """Repeat `attempt`, as a queue would, with a budget that each request uses up."""
    for _ in range(50):
        meter.allows = 1
        try:
            return await attempt()
        except Defer:
            pass
    raise AssertionError("the turn never ended")
