"""Rules on snapshots that real processes on one CPU host cannot produce."""

import pytest
from simulation import RULES

from rankwatch import CommTask, Ending, Frame, GroupInfo, Raised, RankState, Snapshot, State
from rankwatch.diagnose.engine import judge

WORLD, PAIR = GroupInfo("default", (0, 1, 2)), GroupInfo("pair", (0, 1))


def blocked(rank, op, group, **fields):
    return CommTask(rank, op, group, 1, State.STARTED, blocked=True, awaited_at=0.0, **fields)


def verdict(*states, size=3):
    return judge(Snapshot(size, {state.rank: state for state in states}, now=10.0), RULES)


@pytest.mark.parametrize(("stream", "cause"), [(0, "deadlock"), (1, "none")], ids=["host", "device"])
def test_batch_that_may_only_be_connecting_to_a_late_peer_is_no_deadlock(stream, cause):
    batch = tuple(blocked(1, op, WORLD, peer=peer, stream=stream) for op, peer in (("send", 0), ("recv", 2)))
    still = {"steady_for": 5.0, "free_threads": 0}
    states = RankState(0, (blocked(0, "barrier", PAIR),), **still), RankState(1, batch, **still), RankState(2)
    assert verdict(*states).cause == cause


@pytest.mark.parametrize(
    ("issued_at", "host", "size", "culprits"),
    [(8.9, "a", 3, (0,)), (1.0, "a", 3, ()), (8.9, "b", 3, ()), (8.9, "a", 4, ())],
    ids=["its own device", "a timeout", "the network", "an unseen peer"],
)
def test_watchdogs_abort_is_blamed_on_its_rank_only_where_nothing_else_explains_it(issued_at, host, size, culprits):
    task = CommTask(0, "all_reduce", WORLD, 1, State.STARTED, stream=1, issued_at=issued_at)
    aborted = RankState(0, (task,), host="a", ending=Ending(9.0, signal="SIGABRT", native_thread=True))
    assert verdict(aborted, RankState(1, host="a"), RankState(2, host=host), size=size).culprits == culprits


@pytest.mark.parametrize(
    "ending",
    [
        Ending(8.0, signal="SIGTERM"),
        Ending(8.0, 1, stack=(Frame("/job/train.py", 9),)),
        Ending(8.0, 1, raised=Raised("RuntimeError", "DataLoader timed out"), stack=(Frame("/job/train.py", 9),)),
    ],
    ids=["a signal", "an exit", "a timeout of another kind"],
)
def test_rank_that_ends_in_a_call_which_all_have_made_has_died(ending):
    call = {"state": State.STARTED, "stream": 1, "holds_stream": True, "awaited_at": 0.0}
    states = (
        RankState(rank, (CommTask(rank, "all_reduce", WORLD, 1, **call),), ending=ending if rank == 1 else None)
        for rank in range(3)
    )
    found = verdict(*states)
    assert (found.cause, found.culprits, found.proven) == ("died", (1,), True)
