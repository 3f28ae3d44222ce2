"""Each kind of fact that a rule can find, from a small snapshot to the words of its verdict."""

from dataclasses import replace
from functools import partial

import pytest
from snapshots import blocked, done, group, rank, snapshot, stack, world

from rankwatch import Channel, Ending, Frame, GroupInfo, Head, Raised, SilentNode, State, ThreadStack
from rankwatch.diagnose import wording
from rankwatch.tools import judge, render_json
from rankwatch.verdict import CallId

SOURCE = """\
def main():
    for tensor in tensors:
        if tensor.grad:
            reduce(tensor)  # gradient
    if has_data:
        send(data)  # send
    barrier()  # barrier
    store.wait(keys)  # store
    close()  # close
"""
at = partial(stack, SOURCE)
job = partial(snapshot, source=SOURCE)
overdue = partial(job, now=100.0)
DEFAULT = world(3)
WAITING = rank(blocked())
ON_DEVICE = {"stream": 1, "blocked": False, "holds_stream": True}
CLOSED = {DEFAULT.key: 5.0}


def gradients(*counts):
    return rank(*(done(dtype="float32", count=count, stack=at("gradient")) for count in counts))


def digest(value):
    return rank(heads={Channel(DEFAULT.key, ""): Head(900, value)}, groups=(DEFAULT,))


def splits(*sent):
    return rank(blocked("all_to_all", dtype="float32", send_splits=sent, recv_splits=(2,)))


def created(*members):
    first = GroupInfo("1", members, ordinal=1)
    return rank(blocked("new_group", first), groups=(first,))


CASES = {
    "rank 2 passed another size to all_reduce": ("mismatch", job(gradients(4), gradients(4), gradients(5))),
    "rank 2 skipped a collective": ("skipped", job(gradients(1, 2, 3), gradients(1, 2, 3), gradients(1, 3))),
    "rank 1 made a call on group default that differs from the others'": ("mismatch", job(*map(digest, (7, 8, 7)))),
    "ranks 0, 2 disagree on the splits of all_to_all": ("mismatch", job(splits(2, 2, 3), splits(2), splits(2))),
    "rank 2 passed other ranks to new_group, so one name stands for two groups": (
        "mismatch",
        job(created(0, 1, 2), created(0, 1, 2), created(1, 2)),
    ),
    "rank 2 left group default without all_reduce; ranks 0, 1 wait for it": (
        "skipped",
        job(WAITING, WAITING, rank(done("destroy"), closed=CLOSED)),
    ),
    "rank 0 called all_reduce after ranks 1, 2 had left group default": (
        "skipped",
        job(WAITING, *[rank(ending=Ending(5.0, 0))] * 2),
    ),
    "rank 1 left group default without its send; rank 0 waits for it": (
        "skipped",
        job(rank(blocked("recv", peer=1)), rank(done("destroy"), closed=CLOSED), rank()),
    ),
    "rank 2 exited with code 0; ranks 0, 1 still needed it": (
        "died",
        job(WAITING, WAITING, rank(ending=Ending(5.0, 0))),
    ),
    "rank 2 raised KeyError; ranks 0, 1 still needed it": (
        "died",
        job(WAITING, WAITING, rank(blocked("destroy", handling=Raised("KeyError")), closed=CLOSED)),
    ),
    "rank 1 crashed with SIGSEGV; rank 0 still needed it": (
        "died",
        job(WAITING, rank(ending=Ending(5.0, signal="SIGSEGV"))),
    ),
    "node b (rank 1) was lost; rank 0 still needed it": (
        "died",
        overdue(WAITING, size=2, silent=(SilentNode("b", (1,), 1.0),)),
    ),
    "ranks 0, 1 wait for each other": ("deadlock", job(rank(blocked("recv", peer=1)), rank(blocked("recv", peer=0)))),
    "rank 0 skipped a send; ranks 1, 2 wait for it": (
        "skipped",
        job(
            rank(done("send", peer=1, stack=at("send")), blocked("barrier", stack=at("barrier"))),
            rank(done("recv", peer=0), blocked("recv", peer=0)),
            rank(blocked("recv", peer=0)),
        ),
    ),
    "rank 1 is busy outside communication; rank 0 has waited 100 s": (
        "stalled",
        overdue(rank(done(), blocked()), rank(done())),
    ),
    "rank 1 is stopped; rank 0 has waited 100 s": ("stalled", overdue(WAITING, rank(stopped=True))),
    "the GPU of rank 1 is busy or hung before all_reduce; rank 0 has waited 100 s": (
        "stalled",
        overdue(*(rank(blocked(**ON_DEVICE, queued=queued), polled_at=100.0) for queued in (False, True))),
    ),
    "rank 1 is in a call that rankwatch cannot see; rank 0 waits for it": (
        "unknown",
        overdue(WAITING, rank(stacks=(ThreadStack(0, at("store")),))),
    ),
    "ranks 0, 1 all started all_reduce, and it has not finished in 100 s": ("transport", overdue(WAITING, WAITING)),
    "ranks 0, 1 all started all_reduce, and it failed": ("transport", job(*[rank(done(state=State.FAILED))] * 2)),
    "rank 0 has waited 100 s in all_reduce; no one can be named": ("unknown", overdue(WAITING, size=2)),
    "rank 0 gave up waiting, and no one can be named": (
        "unknown",
        job(rank(blocked(), ending=Ending(6.0, signal="SIGALRM")), size=2),
    ),
    "no rank was seen": ("unknown", job(size=2)),
}


@pytest.mark.parametrize("summary", CASES)
def test_fault_gets_its_cause_and_summary(summary):
    cause, state = CASES[summary]
    verdict = judge(state)
    assert (verdict.cause, verdict.summary) == (cause, summary)


TIMED_OUT = done(state=State.FAILED, changed_at=1.0)


@pytest.mark.parametrize(
    "state",
    [
        job(rank(done()), rank(done(), ending=Ending(5.0, signal="SIGTERM"))),
        job(*[rank(done(), ending=Ending(5.0, 1))] * 2),
        job(rank(TIMED_OUT, done(group=group("a", 0))), rank(ending=Ending(5.0, 0))),
        job(rank(blocked("recv", peer=1, timed=True)), rank(ending=Ending(5.0, 0))),
    ],
    ids=["a stopped rank that no one needs", "all exit with a status", "a caught timeout", "an optional message"],
)
def test_end_that_the_job_intends_is_no_fault(state):
    assert judge(state).cause == "none"


def test_calls_that_differ_harmlessly_get_a_note():
    tensors = ({"dtype": "float32", "count": 2}, {"dtype": "uint8", "count": 8})
    verdict = judge(job(*(rank(done("broadcast", root=0, stack=(Frame("a.py", 1),), **one)) for one in tensors)))
    assert (verdict.cause, [note.rpartition("; ")[2] for note in verdict.notes]) == ("none", ["the data arrives whole"])


def test_verdict_identifies_the_call_of_its_heading_and_stores_only_the_heading():
    verdict = judge(job(gradients(4, 4), gradients(4, 4), gradients(4, 5)))
    assert (verdict.heading, verdict.call_id) == ("group default (3 ranks), call 2", CallId(DEFAULT.key, 2))
    assert render_json(verdict) == render_json(replace(verdict, call_id=None))


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (done("send", dtype="float32", count=8, peer=1, tag=3), "send float32[8]"),
        (done("reduce", dtype="float32", count=8, reduce_op="sum", root=1), "reduce float32[8] sum"),
    ],
)
def test_kind_of_a_call_leaves_out_what_differs_between_ranks_that_do_the_same(call, kind):
    assert wording.call_kind(job(rank(call), rank()).ranks[0].tasks[0]) == kind
