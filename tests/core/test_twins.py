"""Whatever an adapter tells them, the compiled writer and the Python one write the same bytes."""

import gc
import os
import sys
import threading
import weakref
from pathlib import Path
from random import Random

import pytest

import rankwatch
from rankwatch import Call, CommError, State
from rankwatch.journal import layout
from rankwatch.plugins import IN_RANKS, Plugins
from rankwatch.record import Record, Recorder

SEEDS = range(int(os.environ.get("SEEDS", 25)))
OPS = (
    "all_reduce",
    "broadcast",
    "all_to_all",
    "send",
    "recv",
    "barrier",
    "destroy",
    "a name that is far too long to fit",
)
SHOWN = "call backend group world index seq digest site flags stream state is_open is_over blocked awaited_at"


class Twins:
    """Both get each order from the same line, so that they see the same stack."""

    def __init__(self, folder, monkeypatch):
        self.now, self.recorders = 1.0, []
        for choice in ("python", "compiled"):
            monkeypatch.setenv("RANKWATCH_RECORDER", choice)
            recorder = Recorder(str(folder), Plugins(IN_RANKS, pytest.fail), lambda: self.now)
            recorder.monitor.start = lambda: None
            recorder.join("twins", 1, 4)
            self.recorders.append(recorder)
        self.groups = [self.both("declare", name, members) for name, members in (("a", range(4)), ("b", (3, 1)))]

    def both(self, method, *args, **kwargs):
        """A list holds an argument for each twin."""
        self.now += 0.5
        results = []
        for twin, recorder in enumerate(self.recorders):
            own = [arg[twin] if isinstance(arg, list) else arg for arg in args]
            results.append(getattr(recorder, method)(*own, **kwargs))
        return results

    def assert_same(self, *records):
        python, compiled = (Path(recorder.files.stem + ".ring").read_bytes() for recorder in self.recorders)
        assert python[layout.HEADS_AT :] == compiled[layout.HEADS_AT :]
        one, other = (
            layout.PROGRESS.unpack(ring[layout.PROGRESS_AT :][: layout.PROGRESS.size]) for ring in (python, compiled)
        )
        assert one[:2] + one[3:] == other[:2] + other[3:]  # but for the size of the notes, which hold times
        assert (
            len(
                {
                    (r.journal.issued, r.journal.last_call, r.guard.enabled, str(r.files.notes.tables.sites))
                    for r in self.recorders
                }
            )
            == 1
        )
        for pair in records:
            assert [isinstance(record, Record) for record in pair] == [True, False]
            assert [getattr(pair[0], name) for name in SHOWN.split()] == [
                getattr(pair[1], name) for name in SHOWN.split()
            ]


@pytest.fixture
def twins(tmp_path, monkeypatch, built):
    return Twins(tmp_path, monkeypatch)


def any_call(random):
    op = random.choice(OPS)
    splits = [tuple(random.choices((1, 2**40), k=4)) for _ in range(2 * (op == "all_to_all"))]
    count, root, peer, tag = (
        random.choice((0, 1, 2**50)),
        random.randint(-1, 3),
        random.randint(-1, 3),
        random.randrange(3),
    )
    return Call(op, random.choice(("", "float32", "é")), count, random.choice(("sum", "max")), root, peer, tag, *splits)


def begin_somehow(twins, random, depth):
    if depth:
        return begin_somehow(twins, random, depth - 1)
    flags = {name: random.random() < 0.7 for name in ("numbered", "batched", "timed", "shared")}
    options = {
        "stream": random.choice((0, 7, 9, 2**55)),
        "on_behalf_of": random.choice((None, sys._getframe(1))),
        **flags,
    }
    arguments = (random.choice([*twins.groups, None]), random.choice(("gloo", "nccl+batch")), any_call(random))
    with rankwatch.label(step=random.choice((None, depth, "warm-up"))):
        try:
            1 / random.randrange(5)
        except ZeroDivisionError:
            return twins.both("begin", *arguments, **options)
        return twins.both("begin", *arguments, **options)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_sequence_of_orders(twins, seed):
    random, records = Random(seed), []

    def orders(count):
        for _ in range(count):
            if not records or random.random() < 0.3:
                records.append(begin_somehow(twins, random, random.randrange(3)))
            record, fence = random.choice(records[-6:]), random.choice((0, 7, 9))
            probe = random.choice((None, lambda: None, lambda: State.FAILED))
            method, args, options = random.choice(
                [
                    ("started", [probe], {"waits_seen": random.random() < 0.5, "fence": fence}),
                    ("waiting", [], {"timed": random.random() < 0.5}),
                    ("waited", [], {"fence": fence}),
                    ("expect_unseen_wait", [], {}),
                    ("finish", [random.choice((State.FINISHED, State.UNOBSERVED))], {}),
                    ("fail", [random.choice((ValueError(), CommError(), KeyboardInterrupt()))], {}),
                ]
            )
            twins.both(method, record, *args, **options)
            tell, event, stream = (
                random.choice(("record_event", "wait_event")),
                random.randrange(3),
                random.choice((7, 9)),
            )
            for recorder in twins.recorders:
                getattr(recorder.journal.writer, tell)(event, stream)

    orders(100)
    twins.assert_same(*records)
    thread = threading.Thread(target=orders, args=[50])
    thread.start()
    thread.join()
    for recorder in twins.recorders:
        recorder.guard.give_up()
    twins.assert_same(*records)
    assert len(records) > 20


def test_ring_that_wraps_fills_with_open_tasks_and_runs_out_of_channels_and_splits(twins):
    random, records = Random(0), []
    for number in range(3 * layout.SLOTS):
        with rankwatch.label(padding="x" * 50):
            records.append(twins.both("begin", twins.groups[0], "gloo", Call("send", peer=0, tag=number)))
        if random.random() < 0.4:
            twins.both("finish", random.choice(records))
    twins.assert_same(*records[::100])
    assert records[-1][1].seq == 0 and records[0][1].seq == 1


def test_site_of_a_long_wait_is_noted(twins):
    record, over = twins.both("begin", twins.groups[0], "gloo", Call("barrier")), threading.Event()
    twins.both("started", record, lambda: None, waits_seen=True)
    waits = threading.Barrier(2)
    thread = threading.Thread(target=lambda: (twins.both("waiting", record), waits.wait(), over.wait()))
    thread.start()
    waits.wait()
    for _ in range(3):
        for recorder in twins.recorders:
            recorder.monitor.tick()
    over.set()
    assert record[0].wait_site == record[1].wait_site != 0


def test_compiled_writer_refuses_bad_arguments_ignores_foreign_tasks_and_can_be_freed(twins):
    writer, (foreign, own) = twins.recorders[1].journal.writer, twins.both("begin", None, "gloo", Call("barrier"))
    for method, args in (("finish", [own, 2]), ("begin", [(), 0, 0, None, None]), ("start", [])):
        with pytest.raises(TypeError):
            getattr(writer, method)(*args)
    with pytest.raises(OverflowError):
        writer.waiting(own, -1)
    assert not writer.finish(foreign, State.FINISHED) and foreign.is_open
    ring = weakref.ref(twins.recorders[1].journal._ring)
    del writer, twins.recorders[:]
    gc.collect()
    assert ring() is None and own.is_open
