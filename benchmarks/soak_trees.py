"""The soak's second workload: trees of runs, of which some fail and some are cancelled."""

import itertools
import random
from collections import Counter, defaultdict

import trio

from trio_ambient import AmbientAgent, FailRun, Retry, current_run, open_store

from .soak_log import lines_in

CHILDREN, BACKLOG = 3, 20
STEPS_OF_A_TREE = 1 + CHILDREN


def ambients(store, log, worker, in_flight, *, lease, slots):
    """The roots' ambient agent, and their children's."""

    async def act(what, root, key):
        in_flight.value += 1
        try:
            log.write(what, worker, root, key)
            await trio.sleep(random.uniform(0.005, 0.03))
        finally:
            in_flight.value -= 1
        return root, key

    async def do(root):
        return await act("do", root, current_run().step_id)

    async def undo(done):
        await act("undo", *done)

    async def step(root):
        log.write("returned", worker, *await current_run().step("do", do, root, undo=undo))

    async def child(trigger):
        await step(trigger.payload)

    async def root(trigger):
        run = current_run()
        await step(run.id)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run.sleep, "pause", 0.05)
            await run.map("children", [run.id] * CHILDREN, to=children)
        if trigger.payload == "fails":
            raise FailRun("as planned", retry=False)

    options = {"retry": Retry(5), "max_concurrent_triggers": slots}
    queue = store.queue("roots", lease=lease, max_backlog=BACKLOG)
    children = AmbientAgent.from_handler(
        child, queue=store.queue("children", lease=lease), **options
    )
    return AmbientAgent.from_handler(root, queue=queue, **options), children


async def produce(roots, log, worker):
    for plan in itertools.cycle(random.sample(["completes", "fails", "is cancelled"], 3)):
        handle = await roots.submit(plan)
        log.write("accepted", worker, handle.id)
        if plan == "is cancelled":
            await trio.sleep(random.uniform(0, 0.1))
            await handle.cancel()


async def check(location, path):
    """Gives a summary, and counts of what must never happen."""
    faults, keys, kills = Counter(), defaultdict(lambda: defaultdict(set)), 0
    for what, _, root, key in lines_in(path):
        kills += what == "killed"
        faults["finished steps ran again"] += what == "do" and key in keys[root]["returned"]
        keys[root][what].add(key)
    async with open_store(location) as store:
        roots = await store.runs(queue="roots", limit=10**6)
        children = defaultdict(list)
        for child in await store.runs(queue="children", limit=10**6):
            children[child.parent_id].append(child)
    faults["lost"] = len({id for id in keys if keys[id]["accepted"]} - {run.id for run in roots})
    interrupted = 0
    for run in roots:
        did, ends = keys[run.id], [child.finished_at for child in children[run.id]]
        if None in (run.finished_at, *ends):
            faults["unfinished"] += 1
            continue
        faults["children outlived their parent"] += sum(end > run.finished_at for end in ends)
        if run.status == "completed":
            faults["completed wrongly"] += len(did["do"]) != STEPS_OF_A_TREE or bool(did["undo"])
        else:
            # A step that a kill interrupted has no result to undo it with. The record must say so.
            left = did["do"] - did["undo"]
            if left & did["returned"] or len(left) > len(run.not_undone):
                faults[f"not undone, with {list(run.not_undone)} on the record"] += 1
            faults["dead"] += run.status == "dead" and run.trigger.payload != "fails"
            interrupted += len(left)
    endings = Counter(str(run.status) for run in roots)
    summary = (
        f"{len(roots):,} trees: {endings['completed']:,} completed, {endings['dead']:,} failed as "
        f"planned, {endings['cancelled']:,} cancelled; {interrupted} interrupted steps on record"
    )
    faults["workloads that did not run"] = not (endings["completed"] and endings["dead"])
    return {"kills": kills, "summary": summary, "faults": +faults}
