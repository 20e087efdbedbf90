"""The durable queues that ours is compared with. They always do plain no-op work."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

PRODUCERS, BULK = 32, 1000
PAYLOAD = {"text": "x" * 1012}


def pgqueuer(url, count, in_bulk=False):
    import asyncpg
    import uvloop
    from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Queries, QueueManager

    async def main():
        pool = await asyncpg.create_pool(url, min_size=16, max_size=16)
        senders = Queries(AsyncpgPoolDriver(pool))
        worker = Queries(AsyncpgDriver(await asyncpg.connect(url)))
        await worker.install()
        manager, numbers, ran = QueueManager(worker), iter(range(count)), []

        @manager.entrypoint("bench")
        async def no_op(job):
            json.loads(job.payload)
            ran.append(True)
            if len(ran) == count:
                manager.shutdown.set()

        async def produce():
            for _ in numbers:
                await senders.enqueue("bench", json.dumps(PAYLOAD).encode())

        async def produce_in_bulk():
            for _ in range(count // BULK):
                payloads = [json.dumps(PAYLOAD).encode() for _ in range(BULK)]
                await senders.enqueue(["bench"] * BULK, payloads, [0] * BULK)

        began = time.perf_counter()
        work = manager.run(timedelta(seconds=0.1), batch_size=256 if in_bulk else PRODUCERS)
        producers = [produce_in_bulk()] if in_bulk else [produce() for _ in range(PRODUCERS)]
        await asyncio.gather(work, *producers)
        return {"rate": len(ran) / (time.perf_counter() - began)}

    return uvloop.run(main())


def huey(path, count):
    """It deletes a task when it takes it, so a crash loses that task: it does less than we do."""
    from huey import SqliteHuey

    queue, ran = SqliteHuey(filename=path, fsync=True, results=False, timeout=60), []

    @queue.task(name="no_op")
    def no_op(payload):
        ran.append(True)

    def produce(_):
        no_op(PAYLOAD)

    def work():
        while len(ran) < count:
            if task := queue.dequeue():
                queue.execute(task)
            else:
                time.sleep(0.001)

    workers = [threading.Thread(target=work, daemon=True) for _ in range(4)]
    began = time.perf_counter()
    for worker in workers:
        worker.start()
    with ThreadPoolExecutor(PRODUCERS) as pool:
        list(pool.map(produce, range(count)))
    for worker in workers:
        worker.join()
    return {"rate": len(ran) / (time.perf_counter() - began)}
