from contextlib import asynccontextmanager

import trio

from trio_ambient import WebhookTrigger


@asynccontextmanager
async def receiving(engine, server=None, **options):
    """A webhook at /hook on a free port, and the list of the triggers that it has delivered."""
    if server is None:
        hook = WebhookTrigger(0, "/hook", engine=engine, **options)
    else:
        hook = WebhookTrigger(server, "/hook", **options)
    triggers = []

    async def deliver(trigger, *, commit=None):
        triggers.append(trigger)

    async with trio.open_nursery() as nursery:
        await nursery.start(hook.run, deliver)
        yield hook, triggers
        nursery.cancel_scope.cancel()
