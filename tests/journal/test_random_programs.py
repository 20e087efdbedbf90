"""Random programs of steps, waits, nurseries, races and children, under random faults."""

import random
from collections import Counter
from contextlib import suppress
from functools import partial
from unittest import mock

import pytest
import trio

from trio_ambient import AmbientError, FailRun, Retry, StepFailed, current_run
from trio_ambient.testing.crashes import CrashingConsumer
from trio_ambient.worker.attempts import Attempts

from .system import ENDED, race

RETRY = Retry(100, initial_delay=0.5, multiplier=1, jitter=0)


def random_program(rng, depth):
    """Durations come from a small set, so that many outcomes fall on the same instant."""
    seconds = rng.choice([0, 0, 1, 1, 3])
    leaves = ["step", "undoable", "undoable", "once", "failing", "sleep", "signal", "timeout"]
    groups = ["in turn", "in turn", "nursery", "race", "call", "map", "dead child", "loop"]
    kind = rng.choice(groups if depth and rng.random() < 0.8 else leaves)
    count = 0 if kind in leaves else 1 if kind in ("call", "loop") else rng.randint(2, 3)
    return [kind, seconds, *(random_program(rng, depth - 1) for _ in range(count))]


def expected_result(program):
    kind, _, *below = program
    if kind in ("in turn", "nursery", "map", "call", "loop"):
        return [expected_result(each) for each in below * (2 if kind == "loop" else 1)]
    return kind


class Trial:
    """Runs one program, causes its faults, and notes what its steps do."""

    def __init__(self, seed, faults):
        self.rng, self.faults = random.Random(seed), faults
        self.program = ["in turn", 0, *(random_program(self.rng, 3) for _ in range(2))]
        self.performed, self.returned, self.undone = Counter(), {}, set()
        self.reached, self.violations = set(), []

    def is_unlucky(self, chance):
        if self.faults and self.rng.random() < chance:
            self.faults -= 1
            return True
        return False

    def choose_crash(self, attempt, changes):
        return self.rng.choice(["before", "after"]) if self.is_unlucky(0.06) else None

    async def handler(self, trigger):
        return await self.run(trigger.payload, "root")

    async def run(self, program, name):
        run, (kind, seconds, *below) = current_run(), program
        parts = [partial(self.run, each, f"{name}.{n}") for n, each in enumerate(below)]
        if (run.id, name) not in self.reached and self.is_unlucky(0.02):
            raise ConnectionError("between two entries")
        self.reached.add((run.id, name))
        match kind:
            case "step" | "undoable":
                await self.step(name, kind, seconds, undo=self.undo if kind == "undoable" else None)
            case "once" | "failing":
                with suppress(StepFailed):
                    await self.step(name, kind, seconds, repeatable=kind != "once")
            case "sleep":
                await run.sleep(name, seconds)
            case "signal":
                await run.wait_for(name, "bell")
            case "timeout":
                assert await run.wait_for(name, timeout=seconds) is None
            case "in turn":
                return [await part() for part in parts]
            case "loop":
                return [await self.run(below[0], f"{name}.{n}") for n in range(2)]
            case "nursery":
                return await gather(parts)
            case "race":
                winner = await race(*(partial(numbered, n, part) for n, part in enumerate(parts)))
                # A replay with another winner has other arguments here, and so fails the run.
                await run.step(f"{name} won", numbered, winner, trio.lowlevel.checkpoint)
            case "call":
                return [await run.call(name, below[0])]
            case "map":
                return await run.map(name, below)
            case "dead child":
                with pytest.raises(AmbientError, match="on purpose"):
                    await run.call(name, ["in turn", 0, *below, ["die", 0]])
            case "die":
                raise FailRun("on purpose", retry=False)
        return kind

    async def step(self, name, kind, seconds, **options):
        key = (current_run().id, name)
        await current_run().step(name, self.perform, *key, kind, seconds, **options)
        self.returned[key] = kind

    async def perform(self, run_id, name, kind, seconds):
        self.performed[key := (run_id, name)] += 1
        if key in self.returned or (kind == "once" and self.performed[key] > 1):
            self.violations.append(f"{kind} {key} ran again")
        await trio.sleep(seconds)
        if kind == "failing" or self.is_unlucky(0.05):
            raise ConnectionError("in a step")
        return key

    async def undo(self, key):
        await trio.sleep(self.rng.choice([0, 1]))
        self.undone.add(tuple(key))


async def numbered(number, fn):
    await fn()
    return number


async def gather(parts):
    results = {}

    async def keep(number, part):
        results[number] = await part()

    async with trio.open_nursery() as nursery:
        for each in enumerate(parts):
            nursery.start_soon(keep, *each)
    return [results[number] for number in range(len(parts))]


async def run_with_faults(system, trial, name, cancel_after):
    """Gives the records of the whole tree, by id, and the root's."""
    slots = trial.rng.choice([1, 4])
    start = partial(system.start, trial.handler, name, retry=RETRY, max_concurrent_triggers=slots)
    ambient = await start()
    handle = await ambient.submit(trial.program)
    for _ in range(100):
        await ambient.signal("bell")
    for turn in range(600):
        if turn == cancel_after:
            await handle.cancel()
        await system.settle()
        if (root := await handle.record()).status in ENDED:
            break
        if trial.is_unlucky(0.05):  # an outage, after which every wait is overdue
            if system.store is not None:
                await system.stop(ambient)
                await system.leap(10)
                ambient = await start()
            else:
                await system.leap(10)
        await system.wait(0.5)
    page = await ambient.inspector.find_runs(limit=1000)
    await system.stop(ambient)
    return {run.id: run for run in page.runs}, root


async def check(system, seed, is_cancelled):
    """Gives how many steps were undone."""
    trial, perform = Trial(seed, faults=seed % 4 * 4), Attempts.perform

    def perform_with_crashes(self, attempt, task):
        attempt.consumer = CrashingConsumer(attempt, trial.choose_crash)
        return perform(self, attempt, task)

    cancel_after = trial.rng.randrange(12) if is_cancelled else None
    with mock.patch.object(Attempts, "perform", perform_with_crashes):
        runs, root = await run_with_faults(system, trial, f"seed {seed}", cancel_after)
    errors = [each.error for run in runs.values() for each in run.failures]
    context = f"seed {seed}: {trial.program}"

    assert not trial.violations, context
    assert not [error for error in errors if "step_changed" in error], context
    if root.status != "cancelled" or not is_cancelled:
        assert root.result == expected_result(trial.program), (context, errors)
    for run in runs.values():
        assert run.status in ENDED, context
        if run.parent_id is not None:
            assert run.finished_at <= runs[run.parent_id].finished_at, context
        assert not [why for why in run.not_undone if "interrupted" not in why], context
    for (run_id, name), kind in trial.returned.items():
        must_be_undone = kind == "undoable" and not stands(runs, run_id)
        assert ((run_id, name) in trial.undone) == must_be_undone, (context, name)
    return len(trial.undone)


@pytest.mark.parametrize("is_cancelled", [False, True], ids=["finishing", "cancelled"])
async def test_faults_change_nothing_that_a_program_can_see(system, is_cancelled):
    async with system:
        seeds = range(8 if system.location else 60)
        assert sum([await check(system, seed, is_cancelled) for seed in seeds]) > 0


def stands(runs, run_id):
    """Whether it completed, as did all above it."""
    run = runs[run_id]
    return run.status == "completed" and (run.parent_id is None or stands(runs, run.parent_id))
