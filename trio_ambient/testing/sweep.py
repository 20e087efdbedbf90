"""Cancel a scenario at every scheduler step in turn."""

import gc
import threading
import warnings
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import attrs
import trio
import trio.testing

from ..values import in_seconds
from . import trio_internals
from .leaks import Holdings
from .trial import Cancellable, Trial

Scenario = Callable[[Cancellable], Awaitable[object]]


@attrs.frozen
class SweepReport:
    """``points`` runs were cancelled; ``missed`` more ended before the step chosen for them.

    ``steps`` has, for each seed, the length of the run that was not cancelled.
    """

    points: int
    missed: int
    steps: dict[int, int]


class SweepFailure(AssertionError):
    """One run of a sweep went wrong.

    Attributes:
        seed: The order of scheduling in that run.
        step: Where it was cancelled, or ``None`` if it was not.
        faults: What went wrong.
        tasks: Where each task stood at the cancel.
    """

    def __init__(self, seed: int, step: int | None, faults: list[str], tasks: list[str]) -> None:
        super().__init__(seed, step, faults, tasks)
        self.seed, self.step, self.faults, self.tasks = seed, step, faults, tasks

    def __str__(self) -> str:
        when = "without being cancelled" if self.step is None else f"cancelled at step {self.step}"
        lines = [f"with seed {self.seed}, {when}:", *(f"  {fault}" for fault in self.faults)]
        if self.step is not None:
            lines += ["the tasks stood here:", *(f"  {task}" for task in self.tasks)]
            lines += [f"to repeat this run, pass seeds=[{self.seed}], at_step={self.step}"]
        return "\n".join(lines)


def sweep_cancellation(
    scenario: Scenario,
    *,
    seeds: Iterable[int] = (0, 1, 2),
    max_points: int = 1000,
    at_step: int | None = None,
    autojump: bool = False,
    timeout: float | timedelta = 10.0,
    grace: float | timedelta = 0.25,
) -> SweepReport:
    """Run ``scenario(cancellable)`` to its end, then again for each step, cancelling there.

    Raises ``SweepFailure`` for the first run that raises, swallows ``Cancelled``, leaks a task,
    thread, descriptor or port, or lasts ``timeout`` real seconds. Threads and descriptors get
    ``grace`` real seconds to go. Every run is a fresh ``trio.run``, so call this from a plain test.

    Each seed is another order of scheduling, and gets at most ``max_points`` cancellations,
    spread evenly. ``autojump`` runs on a mock clock that skips all waiting.
    """
    seeds = list(seeds)
    if not seeds or max_points < 1:
        raise ValueError("a sweep needs at least one seed, and max_points of at least 1")

    def run(seed: int, cancel_at: int | None) -> Trial:
        return _run_trial(
            scenario, seed, cancel_at, autojump, in_seconds(timeout), in_seconds(grace)
        )

    gc.collect()  # or garbage from earlier tests would be blamed on this one
    points = missed = 0
    lengths = {}
    for turn, seed in enumerate(seeds):
        length = lengths[seed] = run(seed, None).steps
        chosen = _choose_steps(length, max_points, phase=turn / len(seeds))
        for step in chosen if at_step is None else [at_step]:
            if run(seed, step).cancelled:
                points += 1
            elif step > length:
                break
            else:
                missed += 1
    return SweepReport(points, missed, lengths)


def _choose_steps(length: int, max_points: int, phase: float) -> Iterable[int]:
    if length < max_points:
        # With sockets and threads a run may outlast the counted one: go on until one does not.
        return range(max_points)
    return [int((n + phase) * (length + 1) / max_points) for n in range(max_points)]


def _run_trial(
    scenario: Scenario,
    seed: int,
    cancel_at: int | None,
    autojump: bool,
    timeout: float,
    grace: float,
) -> Trial:
    clock = trio.testing.MockClock() if autojump else None
    trial = Trial(cancel_at, clock)
    errors: list[BaseException] = []

    def run() -> None:
        try:
            trio.run(scenario, Cancellable(trial), clock=clock, instruments=[trial])
        except BaseException as error:
            errors.append(error)
            trial.faults.append(f"the scenario raised {error!r}")

    # A run that ignores cancellation cannot be ended, but its thread can be left behind.
    thread = threading.Thread(target=run, name="cancellation sweep", daemon=True)
    before = Holdings()
    with trio_internals.seeded_scheduler(seed), _unclosed_resources_noted_in(trial.faults):
        thread.start()
        try:
            thread.join(timeout)
        finally:
            trial.abandoned = thread.is_alive()
        if trial.abandoned:
            trial.faults.append(f"still running after {timeout:g} s")
            trial.faults += [f"stuck task {position}" for position in trial.where_tasks_stand()]
        # After an error nothing is checked for leaks, since its traceback keeps resources alive.
        elif not errors and (leaked := before.leaks(grace)):
            trial.faults += leaked
            gc.collect()  # or a later test would be blamed for this one's garbage
    if trial.faults:
        step = cancel_at if trial.cancelled else None
        raise SweepFailure(seed, step, trial.faults, trial.positions) from next(iter(errors), None)
    if trial.owner is None:
        raise ValueError("the scenario never entered `with cancellable:`, so nothing was tested")
    return trial


@contextmanager
def _unclosed_resources_noted_in(faults: list[str]) -> Iterator[None]:
    """A socket that only the garbage collector closed was leaked too."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "unclosed", ResourceWarning)
        yield
    for warning in caught:
        if warning.category is ResourceWarning and str(warning.message).startswith("unclosed"):
            faults.append(f"leaked descriptor, left to the garbage collector: {warning.message}")
        else:
            warnings.showwarning(
                warning.message, warning.category, warning.filename, warning.lineno
            )
