import itertools
import os
import threading
import time
import warnings

import pytest
import trio
import trio.testing

from trio_ambient.testing import SweepFailure, sweep_cancellation

from . import sources


def reading_one_trigger(make_source):
    async def scenario(cancellable):
        with cancellable:
            async with make_source().subscribe() as triggers:
                await triggers.receive()

    return scenario


def failure_of(scenario, **options):
    with pytest.raises(SweepFailure) as caught:
        sweep_cancellation(scenario, **options)
    return caught.value


def test_every_checkpoint_is_cancelled_once():
    reached = []

    async def scenario(cancellable):
        await trio.testing.wait_all_tasks_blocked()  # set-up is not swept
        passed = 0
        with cancellable:
            for _ in range(4):
                await trio.lowlevel.checkpoint()
                passed += 1
        await trio.lowlevel.checkpoint()
        if cancellable.cancelled:
            reached.append(passed)

    report = sweep_cancellation(scenario, seeds=[7])
    assert reached == [0, 0, 1, 2, 3]  # before the block's first line, then at each checkpoint
    assert (report.points, report.missed, report.steps) == (5, 0, {7: 4})


def test_a_seed_fixes_the_schedule_and_seeds_differ():
    def order_under(seed):
        orders = []

        async def scenario(cancellable):
            order = []

            async def note(number):
                order.append(number)

            with cancellable:
                async with trio.open_nursery() as nursery:
                    for number in range(8):
                        nursery.start_soon(note, number)
            orders.append(tuple(order))

        sweep_cancellation(scenario, seeds=[seed], max_points=3)
        assert len(set(orders)) == 1
        return orders[0]

    assert order_under(1) == order_under(1) != order_under(2)


def test_max_points_spreads_over_the_run_and_seeds_take_different_steps():
    reached = []

    async def scenario(cancellable):
        await trio.testing.wait_all_tasks_blocked()
        started = 0
        with cancellable:
            while started < 99:
                started += 1
                await trio.lowlevel.checkpoint()
        if cancellable.cancelled:
            reached.append(started)

    assert sweep_cancellation(scenario, seeds=[0, 1], max_points=5).points == 10
    assert reached == [1, 20, 40, 60, 80, 10, 30, 50, 70, 90]


@pytest.mark.parametrize(("counted", "later", "points", "missed"), [(5, 2, 3, 3), (2, 5, 6, 0)])
def test_runs_of_varying_length_are_reported_as_they_were(counted, later, points, missed):
    lengths = itertools.chain([counted], itertools.repeat(later))

    async def scenario(cancellable):
        with cancellable:
            for _ in range(next(lengths)):
                await trio.lowlevel.checkpoint()

    report = sweep_cancellation(scenario, seeds=[0])
    assert (report.points, report.missed) == (points, missed)


def test_a_sound_source_passes():
    report = sweep_cancellation(reading_one_trigger(sources.Sound))
    assert report.points == sum(length + 1 for length in report.steps.values())


def test_it_catches_a_leaked_socket():
    kept = []
    failure = failure_of(reading_one_trigger(lambda: sources.LeaksSocket(kept)), grace=0.01)
    port = kept[-1].getsockname()[1]
    kept[-1].close()
    assert f"socket at ('127.0.0.1', {port})" in str(failure)


def test_it_catches_a_port_that_is_freed_only_after_the_block():
    async def scenario(cancellable):
        with cancellable:
            listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
            kept.extend(listeners)
            await trio.lowlevel.checkpoint()
        while kept:
            await kept.pop().aclose()

    kept = []
    assert failure_of(scenario).faults[0].startswith("leaked port")


def test_it_catches_a_socket_left_to_the_garbage_collector():
    failure = failure_of(reading_one_trigger(sources.LeaksSocket))
    assert "left to the garbage collector: unclosed <socket" in str(failure)


def test_it_catches_a_leaked_file_descriptor(tmp_path):
    opened = []

    async def scenario(cancellable):
        with cancellable:
            opened.append(os.open(tmp_path / "log", os.O_CREAT))
            await trio.lowlevel.checkpoint()
            os.close(opened.pop())

    failure = failure_of(scenario, grace=0.01)
    os.close(opened[0])
    assert failure.faults[0].startswith(f"leaked descriptor {opened[0]}")


def test_it_catches_a_thread_left_running():
    stops = []
    failure = failure_of(reading_one_trigger(lambda: sources.LeavesThread(stops)))
    stops[-1].set()
    assert failure.faults == ["leaked thread 'poller'"]


def test_it_catches_an_abandoned_worker_but_not_an_idle_one():
    release = threading.Event()

    async def scenario(cancellable):
        with cancellable:
            await trio.to_thread.run_sync(int)
            with trio.move_on_after(0.001):
                await trio.to_thread.run_sync(work, abandon_on_cancel=True)

    work = int
    sweep_cancellation(scenario)
    work = release.wait
    failure = failure_of(scenario)
    release.set()
    assert "leaked thread" in failure.faults[0]


def test_it_catches_swallowed_cancelled_and_says_where():
    failure = failure_of(reading_one_trigger(sources.SwallowsCancelled))
    assert failure.faults[0].startswith("swallowed Cancelled")
    assert "sources.py" in failure.faults[0]
    assert failure.faults[0].endswith("(run)")


def test_it_catches_cancelled_swallowed_by_the_block_itself():
    async def scenario(cancellable):
        with cancellable:
            try:
                await trio.lowlevel.checkpoint()
            except trio.Cancelled:
                return

    assert failure_of(scenario).faults[0].startswith("swallowed Cancelled")


def test_a_shielded_clean_up_that_times_out_swallows_nothing():
    async def scenario(cancellable):
        with cancellable, trio.move_on_after(1, shield=True):
            await trio.sleep_forever()

    assert sweep_cancellation(scenario, autojump=True).points > 0


def test_a_run_that_never_ends_is_reported():
    failure = failure_of(reading_one_trigger(sources.RetriesForEver), timeout=0.3)
    assert failure.faults[0] == "still running after 0.3 s"
    assert any("stuck task" in fault and "_feed" in fault for fault in failure.faults)


def test_it_catches_a_task_that_outlives_the_block():
    async def scenario(cancellable):
        async with trio.open_nursery() as elsewhere:
            with cancellable:
                elsewhere.start_soon(trio.sleep_forever, name="stray")
            elsewhere.cancel_scope.cancel()

    assert failure_of(scenario).faults[0].startswith("leaked task stray")


def test_a_failed_check_names_the_step_and_the_place_and_can_be_repeated():
    async def transfer(accounts):
        await trio.lowlevel.checkpoint()
        accounts["a"] -= 1
        await trio.lowlevel.checkpoint()
        accounts["b"] += 1

    async def scenario(cancellable):
        await trio.testing.wait_all_tasks_blocked()
        accounts = {"a": 1, "b": 0}
        with cancellable:
            await transfer(accounts)
        assert sum(accounts.values()) == 1, "money was lost"

    failure = failure_of(scenario, seeds=[3])
    assert (failure.seed, failure.step) == (3, 2)
    assert "money was lost" in str(failure.__cause__)
    assert f"test_sweep.py:{transfer.__code__.co_firstlineno + 3} (transfer)" in str(failure)
    assert "seeds=[3], at_step=2" in str(failure)
    assert failure_of(scenario, seeds=[3], at_step=2).step == 2
    assert sweep_cancellation(scenario, seeds=[3], at_step=1).points == 1


def test_autojump_skips_sleeps_but_waits_for_threads():
    async def scenario(cancellable):
        with cancellable:
            await trio.sleep(3600)
            with trio.fail_after(1):
                await trio.to_thread.run_sync(time.sleep, 0.002)
                await trio.lowlevel.checkpoint()

    assert sweep_cancellation(scenario, autojump=True, seeds=[0]).points > 3


def test_other_warnings_still_reach_the_caller():
    async def scenario(cancellable):
        with cancellable:
            warnings.warn("old", DeprecationWarning, stacklevel=1)

    with pytest.warns(DeprecationWarning, match="old"):
        sweep_cancellation(scenario)


def test_a_sweep_that_would_test_nothing_is_refused():
    async def scenario(cancellable):
        await trio.lowlevel.checkpoint()

    with pytest.raises(ValueError, match="never entered"):
        sweep_cancellation(scenario)
    with pytest.raises(ValueError, match="at least one seed"):
        sweep_cancellation(scenario, seeds=[])
