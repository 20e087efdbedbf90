"""What the soak's workers did, in a file of their own, and the checks on it."""

import itertools
import json
import os
from collections import defaultdict
from pathlib import Path


class Log:
    """Each line is one `write` to the file's end, so it outlasts a kill and has a true order."""

    def __init__(self, path):
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def write(self, what, worker, key=None, number=None):
        # A kill can cut a write between two pages of the file. Lines of 256 bytes never span two.
        line = json.dumps([what, worker, key, number]).ljust(255)
        os.write(self._descriptor, f"{line}\n".encode())


def lines_in(path):
    return map(json.loads, Path(path).read_text().splitlines())


def check(path):
    """Counts from the lines `accepted`, `start`, `end` and `killed`. A key's numbers only grow."""
    accepted, ended, starts, kills, kills_in_flight = set(), set(), 0, 0, 0
    in_flight, steps = defaultdict(set), defaultdict(list)
    for what, worker, key, number in lines_in(path):
        if what == "accepted":
            accepted.add((key, number))
        elif what == "killed":
            kills += 1
            kills_in_flight += bool(in_flight[worker])
        else:
            steps[key].append(number)
            if what == "start":
                starts += 1
                in_flight[worker].add((key, number))
            else:
                in_flight[worker].discard((key, number))
                ended.add((key, number))
    return {
        "kills": kills,
        "kills in flight": kills_in_flight,
        "accepted": len(accepted),
        "ran": len(ended),
        "repeats": starts - len(ended),
        "lost": len(accepted - ended),
        "out of order": sum(not _in_order(key, steps[key], accepted) for key in steps),
    }


def _in_order(key, numbers, accepted):
    """A run may repeat, but never once the next has begun."""
    turns = [number for number, _ in itertools.groupby(numbers)]
    # A trigger whose sender was killed before the answer has no promised place.
    promised = [number for number in turns if (key, number) in accepted]
    return len(turns) == len(set(turns)) and promised == sorted(promised)
