"""This process's nurseries and tasks, from Trio's introspection. No frame's variables are read."""

import heapq
import itertools
import re
from collections import deque
from collections.abc import Iterator
from pathlib import PurePath
from typing import NamedTuple

import trio
from starlette.responses import Response
from trio.lowlevel import Task

from ...errors import AmbientError
from ...run.run import current_run
from ..page import PageContext
from ..server import is_serving

_MAX_TASKS = 500
_MAX_IN_NURSERY = 50
_MAX_DEPTH = 40
_MAX_FRAMES = 60
_TASKS_PER_CHECKPOINT = 500
_LIBRARY_PACKAGES = ("trio", "contextlib", "outcome", "types")

# Trio names a task after its function, with the module in front.
_MODULES = re.compile(r"^(?:[a-z_][a-z0-9_]*\.|<locals>\.)+(?=[\w.<>]+$)")


class Frame(NamedTuple):
    module: str
    function: str
    place: str

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


class Nursery(NamedTuple):
    is_cancelled: bool
    tasks: "list[Node]"
    unlisted: int


class Node(NamedTuple):
    name: str
    run_id: str | None  # only on the task in which the run begins
    frames: list[Frame]
    nurseries: list[Nursery]

    @property
    def waits_in(self) -> Frame | None:
        """The innermost frame of the user's own code, or else of this library."""
        outside_trio = [frame for frame in self.frames if frame.package not in _LIBRARY_PACKAGES]
        users = [frame for frame in outside_trio if frame.package != "trio_ambient"]
        return next(reversed(users or outside_trio or self.frames), None)

    @property
    def waits_for(self) -> str:
        """What Trio was asked to do by the innermost code that is not its own."""
        frames = (frame for frame in reversed(self.frames) if frame.package != "types")
        inner = list(itertools.takewhile(lambda frame: frame.package == "trio", frames))
        function = inner[-1].function if inner else ""
        is_leaving_block = function.endswith(".__aexit__") and bool(self.nurseries)
        return "its nursery" if is_leaving_block else function


async def show(ctx: PageContext) -> Response:
    root = trio.lowlevel.current_root_task()
    assert root is not None
    budget = iter(range(_MAX_TASKS))
    # The root only holds the main task and Trio's system tasks.
    top = [task for nursery in root.child_nurseries for task in _ordered(nursery)]
    top.sort(key=lambda task: not task.child_nurseries)
    tree = [_node(task, None, budget, 0) for task in top[:_MAX_IN_NURSERY]]
    draining = [each.name for each in ctx.catalog.ambients if each.status == "draining"]
    tasks = await _first_tasks_of_runs(root)
    runs = [_node(task, None, iter(()), 0) for task in itertools.islice(tasks, _MAX_IN_NURSERY)]
    return await ctx.page(
        "tasks.html", tree=tree, draining=draining, runs=runs, run_count=len(tasks)
    )


async def _first_tasks_of_runs(root: Task) -> list[Task]:
    """It looks at every task, since the runs may be in a part of the tree that is not shown."""
    found: dict[str, Task] = {}
    unvisited, visited = deque([root]), 0
    while unvisited:
        task, visited = unvisited.popleft(), visited + 1
        if not visited % _TASKS_PER_CHECKPOINT:
            await trio.lowlevel.checkpoint()
        if (run_id := _run_of(task)) is not None:
            found.setdefault(run_id, task)
        unvisited += (child for nursery in task.child_nurseries for child in nursery.child_tasks)
    return [found[run_id] for run_id in sorted(found)]


def _node(task: Task, outer_run: str | None, budget: Iterator[int], depth: int) -> Node:
    if task.context.get(is_serving):
        return Node("console", None, [], [])
    run_id, nurseries = _run_of(task), []
    for nursery in task.child_nurseries:
        listed = _ordered(nursery) if depth < _MAX_DEPTH else []
        nodes = [
            _node(child, run_id, budget, depth + 1)
            for child, _ in zip(listed, budget, strict=False)
        ]
        unlisted = len(nursery.child_tasks) - len(nodes)
        nurseries.append(Nursery(nursery.cancel_scope.cancel_called, nodes, unlisted))
    own_run = None if run_id == outer_run else run_id
    return Node(_MODULES.sub("", task.name), own_run, _frames(task), nurseries)


def _ordered(nursery: trio.Nursery) -> list[Task]:
    """A nursery keeps no order. This one holds still from one look to the next."""
    return heapq.nsmallest(_MAX_IN_NURSERY, nursery.child_tasks, key=lambda t: (t.name, id(t)))


def _run_of(task: Task) -> str | None:
    try:
        return task.context.copy().run(current_run).id
    except AmbientError:
        return None


def _frames(task: Task) -> list[Frame]:
    return [
        Frame(
            str(frame.f_globals.get("__name__", "")),
            frame.f_code.co_qualname,
            f"{PurePath(frame.f_code.co_filename).name}:{line}",
        )
        for frame, line in deque(task.iter_await_frames(), _MAX_FRAMES)
    ]
