"""Watchers' dealings with each other over time, in one process."""

import errno
import gc
import json
import threading
import time
from dataclasses import replace

import pytest
from cluster_files import write_run
from cluster_simulation import simulate
from msgspec.structs import replace as amend
from simulation import RULES

from rankwatch.snapshot import RankState
from rankwatch.verdict import Coverage, Verdict
from rankwatch.watch.cluster import membership, messages
from rankwatch.watch.cluster.attempts import SharedWorlds
from rankwatch.watch.cluster.collector import Collector, Node
from rankwatch.watch.cluster.judge import Judge
from rankwatch.watch.cluster.membership import Membership
from rankwatch.watch.cluster.messages import Brief, Part, Ruling, Summary
from rankwatch.watch.cluster.onlooker import Onlooker
from rankwatch.watch.cluster.shared_folder import SharedFolder
from rankwatch.watch.evidence import Evidence, Finding
from rankwatch.watch.storage.archive import Archive
from rankwatch.watch.storage.folder import Run


def part(number, rank, now=10.0, *, rendezvous="port", size=2, began_at=0.0, **fields):
    briefs = (Brief(rank, "", "", "", None, 0.0, 0.0, None),)
    return Part(number, rendezvous, size, "job.py", began_at, now, briefs, **fields)


def node(name, *parts, **fields):
    return Node(name, Summary(name, parts=parts, **fields), 0.0, 0.0)


def pairs(worlds):
    return [sorted(f"{name}{one.part.number}" for name, one in world.witnesses.items()) for world in worlds.all]


def test_worlds_of_the_same_processes_are_not_crossed_when_one_node_reports_later():
    worlds = SharedWorlds()
    a, b = (
        node(name, part(1, rank, left_at=9.0), part(2, rank, joined_at=9.0, ordinal=1))
        for rank, name in enumerate("ab")
    )
    worlds.sort([a])
    worlds.sort([a, b])
    assert pairs(worlds) == [["a1", "b1"], ["a2", "b2"]]


@pytest.mark.parametrize(("left_at", "expected"), [(None, [["a1", "b1"]]), (10.0, [["a1"], ["b1"]])])
def test_processes_that_count_their_worlds_differently_share_one_if_they_are_in_it_together(left_at, expected):
    worlds = SharedWorlds()
    for now, left in ((10.0, None), (12.0, left_at)):
        worlds.sort([node("a", part(1, 0, now, ordinal=3, left_at=left)), node("b", part(1, 1, now, joined_at=9.9))])
    assert pairs(worlds) == expected


def test_world_is_known_by_a_part_that_the_next_judge_will_see():
    worlds, late = SharedWorlds(), node("b", part(1, 1, rendezvous=""))
    worlds.sort([node("a", part(1, 0, rendezvous="")), late])
    worlds.sort([node("a", part(2, 0)), late])
    worlds.sort([node("a", part(2, 0)), node("b", part(2, 1))])
    assert [world.first for world in worlds.all] == [("a", 2)]


@pytest.mark.parametrize("rendezvous", ["", "port"])
def test_node_that_is_started_again_while_the_others_wait_to_meet_it_makes_a_new_attempt_with_them(rendezvous):
    worlds = SharedWorlds()
    crashed = node("b", part(1, 1, 3.0, rendezvous=rendezvous, left_at=3.0, is_falling=True), has_ended=True)
    for now, has_met in ((10.0, False), (12.0, True)):
        again = part(1, 1, now, began_at=8.0, joined_at=9.9, has_communicated=has_met)
        worlds.sort([node("a", part(1, 0, now, has_communicated=has_met)), crashed, node("c", again)])
    assert pairs(worlds) == [["b1"], ["a1", "c1"]]


class Court:
    """A judge that has found a skipped call in a simulated job."""

    def __init__(self, folder):
        write_run(folder, snapshot := simulate("skip_dp", 48))
        self.folder, self.now = folder, snapshot.now
        self.nodes = Collector(SharedFolder(folder / "exchange"), 1).collect(self.now)
        self.archive = Archive(folder, Run(), RULES, pytest.fail)
        self.archive.begin(is_new_run=True)
        self.judge = Judge(Ruling(), self.archive, RULES, 60.0, lambda _: None)
        assert self.consider(0, last=True).verdict.cause == "skipped"

    def consider(self, seconds, **options):
        self.now += seconds
        self.judge.consider(self.nodes, self.now, 10.0, **options)
        self.archive.drain()
        return self.judge.ruling

    def move_on(self, *, whole=False, **fields):
        """Each node leaves its world and joins another, or the first alone makes a `whole` one."""
        for place, one in enumerate(self.nodes):
            *_, old = one.summary.parts
            new = amend(old, number=old.number + 1, joined_at=self.now, ordinal=old.ordinal + 1, **fields)
            new = amend(new, parcel=0, marks={}, is_troubled=False, size=len(old.ranks) if whole else old.size)
            parts = (amend(old, left_at=self.now, gone_at=self.now), *[new] * (not whole or not place))
            self.nodes[place] = replace(one, summary=amend(one.summary, parts=parts, kill_after=1.0))


def test_job_that_recovers_on_one_node_is_neither_ended_nor_described_by_the_attempt_before(tmp_path):
    court = Court(tmp_path)
    court.move_on(whole=True, began_at=court.now)
    (tmp_path / "verdict.json").write_text("that node's")
    ruling = court.consider(100, last=True)
    assert ruling.is_superseded and not ruling.should_end
    assert (tmp_path / "verdict.json").read_text() == "that node's"


@pytest.mark.parametrize(("is_restart", "cause"), [(False, "skipped"), (True, "unknown")])
def test_fault_stands_while_the_same_processes_go_on_in_another_world(tmp_path, is_restart, cause):
    court = Court(tmp_path)
    court.move_on(began_at=court.now * is_restart)
    court.consider(1, last=True)
    assert json.loads((tmp_path / "verdict.json").read_text())["cause"] == cause


def test_judge_keeps_only_the_verdicts_of_attempts_long_past(tmp_path):
    def states():
        gc.collect()
        return sum(type(one) is RankState for one in gc.get_objects())

    before, court = states(), Court(tmp_path)
    for _ in range(3):
        court.move_on(began_at=court.now)
        court.consider(10)
    court.consider(10, last=True)
    assert states() == before and court.judge.verdict.notes[0].startswith("attempt 1: rank")


@pytest.fixture
def crashed(tmp_path):
    """The exchange of a run whose watchers were killed, on a folder that had lagged."""
    exchange = SharedFolder(tmp_path)
    judge = Membership(exchange)
    judge.join()
    judge.patience = 10.0
    judge.post(2, Ruling())
    return exchange


def test_watchers_after_a_crash_do_not_each_wait_for_the_dead_run(crashed):
    judge, late = Membership(crashed), Membership(crashed)
    waiting = threading.Thread(target=late.join, daemon=True)
    waiting.start()
    time.sleep(0.1)
    crashed.claim("2/terms/1")
    judge.run, judge.term = 2, 1
    for _ in range(30):
        judge.post(1, Ruling())
        waiting.join(0.1)
    assert late.run == 2


def test_watcher_whose_job_has_ended_does_not_wait_out_a_dead_runs_patience(crashed, monkeypatch):
    monkeypatch.setattr(membership, "LEAST_PATIENCE", 0.05)
    began = time.monotonic()
    assert Membership(crashed).join(lambda: True) and time.monotonic() - began < 10


def test_patience_that_one_stall_has_stretched_wears_off(tmp_path, monkeypatch):
    judge, began = Membership(SharedFolder(tmp_path)), time.monotonic()
    judge.join()
    judge.patience = 120.0
    for seconds in range(1, 900, 2):
        monkeypatch.setattr(time, "monotonic", lambda now=began + seconds: now)
        judge.look()
    assert judge.patience == membership.LEAST_PATIENCE


def test_board_that_nfs_replaces_under_its_reader_is_no_error(tmp_path, monkeypatch):
    def stale(*_):
        raise OSError(errno.ESTALE, "Stale file handle")

    judge = Membership(SharedFolder(tmp_path))
    judge.join()
    monkeypatch.setattr(SharedFolder, "get", stale)
    judge.look()
    assert judge.term == 1


def test_last_verdict_on_all_nodes_is_not_replaced_by_one_nodes_own(tmp_path):
    for seen, cause in ((4, "skipped"), (2, "died")):
        archive = Archive(tmp_path, Run(), RULES, pytest.fail)
        archive.begin(is_new_run=False)
        verdict = Verdict(cause, "", culprits=(1,), final=True, coverage=Coverage(4, seen))
        archive.put(None, Finding(verdict, Evidence(4, (), 0, 60), {}, simulate("busy", 48)), on_top=True)
        archive.drain()
    assert json.loads((tmp_path / "verdict.json").read_text())["cause"] == "skipped"


def test_step_that_failed_before_the_job_began_is_no_attempt(tmp_path):
    write_run(tmp_path, snapshot := simulate("busy", 48))
    first, *others = Collector(SharedFolder(tmp_path / "exchange"), 1).collect(snapshot.now)
    step = amend(part(0, 0, rendezvous="", size=48, began_at=-9.0, left_at=-8.0, is_falling=True), program="pip")
    first = replace(first, summary=amend(first.summary, parts=(step, *first.summary.parts), has_ended=True))
    judge = Judge(Ruling(), Archive(tmp_path, Run(), RULES, pytest.fail), RULES, 60.0, pytest.fail)
    judge.consider([first, *others], snapshot.now, 10.0, last=True)
    assert (judge.verdict.cause, judge.verdict.notes) == ("none", ())


def test_top_shows_the_main_world_and_not_a_small_one_beside_it(tmp_path):
    exchange = SharedFolder(tmp_path)
    for one in (node("a", part(1, 0)), node("b", part(1, 1), part(2, 0, size=1, began_at=5.0))):
        exchange.put(f"1/nodes/{one.name}", messages.encode(one.summary))
    assert [(line.rank, line.host) for line in Onlooker(exchange, tmp_path).look().lines] == [(0, "a"), (1, "b")]
