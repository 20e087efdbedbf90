"""A FastAPI route that submits a run, and answers with its result if that comes soon.

export SHOP_DATABASE=shop.db  # or a postgresql:// URL
uvicorn --app-dir docs/examples shop_fastapi:app
curl -X PUT 'localhost:8000/orders/7?item=tea'
"""

import asyncio
import os

from fastapi import FastAPI, HTTPException, Response

from trio_ambient import AmbientError
from trio_ambient.client import Client

app = FastAPI()
client = Client(os.environ["SHOP_DATABASE"])


@app.put("/orders/{number}")
async def place_order(number: int, item: str, response: Response, wait: float = 10):
    order = {"id": number, "item": item}
    try:
        # With an id, a caller who asks again gets the same run.
        run = await asyncio.to_thread(client.submit, "orders", order, id=f"order {number}")
        receipt = await asyncio.to_thread(client.result, run, timeout=min(30, wait))
    except TimeoutError:
        response.status_code = 202
        return {"run": run}
    except AmbientError as error:
        if error.code == "run.dead":
            raise HTTPException(402, "the order could not be charged") from error
        if error.code in ("store.unavailable", "agent.ambient.queue_full"):
            raise HTTPException(503, "try again soon") from error
        raise
    return {"run": run, "receipt": receipt}
