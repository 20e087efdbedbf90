"""`Client.submit`, against a plain insert and commit of the same payload. Commits are synced.

The plain insert uses the connection that is passed as `connection=`. No worker runs. The kinds
take turns of 100 calls, so that a drift in the disk's speed meets them all.
"""

import json
import sqlite3
import time
from contextlib import closing

import psycopg

from trio_ambient.client import Client

from .measure import ROUNDS, Ratio, apart, scaled
from .places import new_stores

PAYLOAD = {"order": 7, "note": "x" * 1000}


def costs(location, count):
    """The mean milliseconds of a call of each kind."""
    is_postgres = location.startswith("postgresql://")
    connect, key, mark = (
        (psycopg.connect, "BIGSERIAL", "%s") if is_postgres else (sqlite3.connect, "INTEGER", "?")
    )
    with Client(location) as client, closing(connect(location)) as connection:
        if not is_postgres:
            connection.execute("PRAGMA synchronous = FULL")
        connection.execute(f"CREATE TABLE plain (id {key} PRIMARY KEY, body TEXT)")
        connection.commit()

        def plain(n):
            connection.execute(f"INSERT INTO plain (body) VALUES ({mark})", [json.dumps(PAYLOAD)])
            connection.commit()

        def joined(n, id=None):
            client.submit("bench", PAYLOAD, id=id, connection=connection)
            connection.commit()

        calls = {
            "plain": plain,
            "with connection=": joined,
            "with connection= and an id": lambda n: joined(n, f"order {n}"),
            "on its own connection": lambda n: client.submit("bench", PAYLOAD),
        }
        seconds = dict.fromkeys(calls, 0.0)
        for first in range(0, count, 100):
            for name, call in calls.items():
                began = time.perf_counter()
                for n in range(first, min(first + 100, count)):
                    call(n)
                seconds[name] += time.perf_counter() - began
    return {"ms": {name: 1000 * total / count for name, total in seconds.items()}}


def run():
    with new_stores() as stores:
        for database, new_store in stores.items():
            turns = [apart(costs, new_store(), scaled(2000))["ms"] for _ in range(ROUNDS)]
            sides = {name: {"turns": [{"ms": turn[name]} for turn in turns]} for name in turns[0]}
            plain = sides.pop("plain")
            for name, side in sides.items():
                work, against = f"{database}, Client.submit {name}", "insert and commit"
                yield Ratio(work, side, against, plain, 2, field="ms", lower_is_better=True)
