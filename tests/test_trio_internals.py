"""What ``testing/trio_internals.py`` relies on, so that a new version of Trio fails here first."""

import ast
import threading
from pathlib import Path

import pytest
import trio

import trio_ambient
from trio_ambient.testing import trio_internals

CHANGED = "Trio has changed: update trio_ambient/testing/trio_internals.py"


@pytest.mark.parametrize(
    "path",
    [
        "task._next_send",
        "task._next_send_fn",
        "core._run._ALLOW_DETERMINISTIC_SCHEDULING",
        "core._run._r.seed",
        "core._thread_cache.THREAD_CACHE._idle_workers",
    ],
)
async def test_the_attributes_that_we_use_exist(path):
    root, *names = path.split(".")
    found = {"task": trio.lowlevel.current_task(), "core": trio._core}[root]
    for name in names:
        assert hasattr(found, name), f"{path} is gone. {CHANGED}"
        found = getattr(found, name)


def test_a_seed_fixes_the_order_of_tasks():
    async def main():
        order = []

        async def note(number):
            for _ in range(20):
                order.append(number)
                await trio.lowlevel.checkpoint()

        async with trio.open_nursery() as nursery:
            for number in range(3):
                nursery.start_soon(note, number)
        return order

    def order_with(seed):
        with trio_internals.seeded_scheduler(seed):
            return trio.run(main)

    assert order_with(1) == order_with(1) != order_with(2), CHANGED


async def test_a_worker_thread_is_idle_only_once_it_has_finished():
    thread, idle = await trio.to_thread.run_sync(
        lambda: (threading.current_thread(), trio_internals.idle_worker_threads())
    )
    assert thread not in idle, CHANGED
    assert thread in trio_internals.idle_worker_threads(), CHANGED


def test_an_instrument_sees_the_error_that_a_task_gets_and_that_it_then_returns():
    seen = []

    class Watcher(trio.abc.Instrument):
        def before_task_step(self, task):
            if task.name.endswith("main") and (
                error := trio_internals.error_about_to_be_raised_in(task)
            ):
                seen.append(type(error))
                trio_internals.call_if_next_step_returns(task, lambda: seen.append("returned"))

    async def main():
        with trio.move_on_after(0):
            await trio.sleep_forever()

    trio.run(main, instruments=[Watcher()])
    assert seen == [trio.Cancelled, "returned"], CHANGED


async def test_no_other_module_uses_trio_s_private_names():
    async with trio.open_nursery() as nursery:
        objects = [nursery, nursery.cancel_scope, trio.lowlevel.current_task(), trio.Event()]
    objects += [trio, trio.CapacityLimiter(1), trio.Lock(), *trio.open_memory_channel(0)]
    private = {name for each in objects for name in dir(each) if name[0] == "_" != name[1]}
    assert modules_that_use(private) == {"trio_internals.py"}


def modules_that_use(names):
    def uses(node):
        if isinstance(node, ast.Attribute):
            return node.attr in names and ast.unparse(node.value) != "self"
        return isinstance(node, ast.Import | ast.ImportFrom) and " trio._" in ast.unparse(node)

    sources = Path(trio_ambient.__file__).parent.rglob("*.py")
    return {path.name for path in sources if any(map(uses, ast.walk(ast.parse(path.read_text()))))}
