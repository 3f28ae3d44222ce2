"""Small snapshots, written as each rank's calls in order.

snapshot(rank(done(), blocked("barrier")), rank(done(), ending=Ending(5.0, signal="SIGKILL")))
"""

import ast
from collections import Counter
from dataclasses import replace

from rankwatch import CommTask, Frame, GroupInfo, RankState, Snapshot, State

FILE = "/job/train.py"


def done(op="all_reduce", group=None, **fields):
    """A finished call, by default on the whole world."""
    return {"op": op, "group": group, **fields}


def blocked(op="all_reduce", group=None, **fields):
    """A call that the main thread has been inside since time 0."""
    return done(op, group, **{"state": State.STARTED, "blocked": True, "awaited_at": 0.0, **fields})


def group(name, *members):
    return GroupInfo(name, members)


def world(size):
    return GroupInfo("default", tuple(range(size)))


def rank(*calls, **fields):
    """A rank whose journal stands still, and that has no thread outside its calls."""
    return calls, {"steady_for": 5.0, "free_threads": 0, **fields}


def snapshot(*ranks, size=None, now=10.0, source="", **fields):
    """The first ranks of a world. Their calls get sequence numbers, and are overdue from `now=60` on."""
    size, states = size or len(ranks), {}
    for number, (calls, state) in enumerate(ranks):
        counts, tasks = Counter(), []
        for index, call in enumerate(calls, 1):
            task = CommTask(number, **{**call, "group": call["group"] or world(size)}, index=index)
            counts[task.channel] += 1
            tasks.append(replace(task, seq=counts[task.channel] if task.channel else 0))
        states[number] = RankState(number, tuple(tasks), **state)
    return Snapshot(size, states, now, sources={FILE: source}, **fields)


def stack(source, names):
    """The frames of the lines that end in `# name`, outermost first."""
    numbers = {line.partition("# ")[2]: number for number, line in enumerate(source.splitlines(), 1)}
    functions = ast.parse(source).body
    lines = (numbers[name] for name in names.split())
    return tuple(Frame(FILE, line, next(f.name for f in functions if f.end_lineno >= line)) for line in lines)
