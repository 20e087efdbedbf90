"""Invariants under any order of arrivals, failures, pauses, drains and cancellation."""

import math
import threading

import trio
import trio.testing
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.harness import Manual, adds_up
from trio_ambient import AmbientAgent, AmbientStatus, Retry, Throttle, WhenBusy

SLOTS, MAX_PENDING = 3, 6


class Machine(RuleBasedStateMachine):
    """Hypothesis is synchronous, so Trio runs in a thread and each step waits until it is idle."""

    @initialize(
        when_busy=st.sampled_from(WhenBusy),
        debounce=st.sampled_from([None, 1.0]),
        throttle=st.sampled_from([None, None, Throttle(2, 3.0)]),
        retry=st.sampled_from([None, Retry(2, jitter=0)]),
    )
    def start(self, **options):
        self.only_keys_delay = not any(options[name] for name in ("debounce", "throttle", "retry"))
        self.source, self.clock, self.scope = Manual(), trio.testing.MockClock(), trio.CancelScope()
        self.ambient = AmbientAgent(
            None,
            self.source,
            handler=self.handler,
            key=lambda trigger: trigger.payload[0],
            max_concurrent_triggers=SLOTS,
            max_pending=MAX_PENDING,
            **options,
        )
        self.when_busy = options["when_busy"]
        self.running, self.latest, self.faults, self.sent, self.begun = {}, {}, [], [], set()
        ready, self.done = threading.Event(), trio.Event()
        self.thread = threading.Thread(target=lambda: trio.run(self.main, ready, clock=self.clock))
        self.thread.start()
        assert ready.wait(10)

    async def main(self, ready):
        self.token = trio.lowlevel.current_trio_token()
        with self.scope:
            async with trio.open_nursery() as nursery:
                await nursery.start(self.ambient.run)
                ready.set()
        await self.done.wait()

    async def handler(self, trigger, agent):
        key, number = trigger.payload
        if key in self.running:
            self.faults.append(f"two runs for {key}")
        if number < self.latest.get(key, 0):
            self.faults.append(f"{key} out of order")
        self.latest[key] = number
        self.begun.add(number)
        self.running[key], verdict = trio.open_memory_channel(math.inf)
        try:
            if await verdict.receive():
                raise ValueError("asked to fail")
        finally:
            del self.running[key]

    def step(self, fn, *args):
        async def settled():
            if (result := fn(*args)) is not None:
                await result
            await trio.testing.wait_all_tasks_blocked()

        trio.from_thread.run(settled, trio_token=self.token)

    def taking_triggers(self):
        is_open = self.ambient.status in (AmbientStatus.RUNNING, AmbientStatus.PAUSED)
        return is_open and self.ambient.statistics().pending < MAX_PENDING

    @precondition(taking_triggers)
    @rule(keys=st.lists(st.sampled_from("aabcd"), min_size=1, max_size=4))
    def arrive(self, keys):
        for key in keys:
            if self.taking_triggers():
                self.sent.append((key, len(self.sent)))
                self.step(self.source.send, self.sent[-1])

    @precondition(lambda self: self.running)
    @rule(index=st.integers(0, SLOTS), fails=st.booleans())
    def finish(self, index, fails):
        key = sorted(self.running)[index % len(self.running)]
        self.step(self.running[key].send_nowait, fails)

    @rule(seconds=st.sampled_from([0.5, 2.0]))
    def wait(self, seconds):
        self.step(self.clock.jump, seconds)

    @rule(paused=st.booleans())
    def pause(self, paused):
        self.step(self.ambient.pause if paused else self.ambient.resume)

    @precondition(lambda self: len(self.sent) > 8)
    @rule(hard=st.booleans())
    def stop(self, hard):
        self.step(self.scope.cancel if hard else lambda: self.ambient.request_drain(3))

    @invariant()
    def holds(self):
        stats = self.ambient.statistics()
        assert not self.faults
        assert adds_up(stats)
        assert stats.accepted == len(self.sent)
        assert stats.running == len(self.running) <= SLOTS
        assert stats.pending <= MAX_PENDING + SLOTS
        if self.ambient.status is AmbientStatus.STOPPED:
            assert stats.pending == stats.running == 0

    @invariant()
    def nothing_waits_without_cause(self):
        could_start = self.ambient.status is AmbientStatus.RUNNING and len(self.running) < SLOTS
        if could_start and self.only_keys_delay and self.when_busy is WhenBusy.QUEUE:
            assert {key for key, n in self.sent if n not in self.begun} <= set(self.running)

    def teardown(self):
        if hasattr(self, "thread"):
            self.step(self.scope.cancel)
            self.holds()
            self.token.run_sync_soon(self.done.set)
            self.thread.join()


TestMachine = Machine.TestCase
TestMachine.settings = settings(
    derandomize=True, deadline=None, max_examples=150, stateful_step_count=30
)
