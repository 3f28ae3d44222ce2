"""On GPUs too, a correct program gets no verdict and one injected fault gets its rank, whenever journals are read."""

import os
from dataclasses import replace
from random import Random

import pytest
from simulation import STALL_AFTER
from stream_simulation import STREAMS, Item, Kernel, Launch, StreamSimulation, StreamWait, generate

from rankwatch import Call
from rankwatch.diagnose.rules import unknown
from rankwatch.record import cuda
from rankwatch.tools import judge
from rankwatch.watch.cluster import excerpts
from rankwatch.watch.cluster.dump_codec import DumpDecoder, DumpEncoder

pytestmark = pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 8))))


class Case:
    def __init__(self, folder, seed, monkeypatch):
        self.random = Random(seed)
        self.programs = generate(self.random)
        self.culprit = self.random.randrange(len(self.programs))
        self._folder, self._monkeypatch, self._is_eager = folder, monkeypatch, seed % 2 == 0

    def inject(self, change):
        """`change` gives the steps that replace one of the culprit's collectives on a group of three or more."""
        program = self.programs[self.culprit]
        steps = enumerate(program[:-1])
        place = self.random.choice(
            [n for n, one in steps if isinstance(one, Launch) and one.is_collective and one.members[2:]]
        )
        program[place : place + 1] = change(program[place])

    def run(self):
        def use(runtime):
            self._monkeypatch.setattr(cuda, "runtime", lambda: runtime)

        self.simulation = StreamSimulation(self._folder, self.random, self.programs, use, is_eager=self._is_eager)
        return list(self.simulation.run())

    def verdict_by_the_clock(self):
        """It must be the same from what other nodes' watchers would send."""
        verdict, snapshot = self.simulation.wait(STALL_AFTER), self.simulation.finding().snapshot
        sent = DumpDecoder().decode(DumpEncoder().encode(excerpts.dump_content(snapshot, (), timed=False)), 0.0).states
        judged = judge(replace(snapshot, ranks={state.rank: state for state in sent}))
        assert (judged.cause, judged.culprits, judged.proven) == (verdict.cause, verdict.culprits, verdict.proven)
        return verdict


@pytest.fixture
def case(tmp_path, seed, monkeypatch, each_recorder):
    return Case(tmp_path, seed, monkeypatch)


def test_correct_program_gets_no_verdict(case):
    assert {verdict.cause for verdict in case.run()} == {"none"}
    assert all(rank.ending for rank in case.simulation.ranks)


@pytest.mark.parametrize(
    "hold_up", [lambda step: ["stall"], lambda step: [Kernel(step.stream, ends=False), step]], ids=["host", "kernel"]
)
def test_rank_that_is_held_up_is_named_by_the_clock_and_nothing_is_proven(case, hold_up):
    case.inject(hold_up)
    assert {verdict.cause for verdict in case.run()} == {"none"}
    verdict = case.verdict_by_the_clock()
    assert (verdict.cause, verdict.culprits, verdict.proven) == ("stalled", (case.culprit,), False)
    case.simulation.wait(STALL_AFTER)
    assert unknown.find(case.simulation.finding().snapshot) is None


def test_gpus_that_are_all_busy_wait_for_no_one(case):
    for program in case.programs:
        program[:0] = [Kernel(stream, ends=False) for stream in range(STREAMS)]
    assert {verdict.cause for verdict in (*case.run(), case.simulation.wait(STALL_AFTER))} == {"none"}


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("mismatch", lambda step: [replace(step, calls=(replace(step.calls[0], count=500),))]),
        ("died", lambda step: ["die"]),
    ],
    ids=["another size", "a death"],
)
def test_provable_fault_gets_its_rank(case, cause, change):
    case.inject(change)
    verdicts = case.run()
    assert (verdicts[-1].cause, verdicts[-1].culprits, verdicts[-1].proven) == (cause, (case.culprit,), True)
    assert all(case.culprit in verdict.culprits for verdict in verdicts if verdict.is_fault)


@pytest.mark.parametrize(
    ("between", "proven"),
    [(StreamWait(1, 0, True), True), (StreamWait(1, 0, False), False), (Item(0), False)],
    ids=["a stream's wait", "one that is not seen", "the host's wait"],
)
def test_two_groups_in_another_order_get_their_rank_and_never_the_transport(case, between, proven):
    everyone = tuple(range(len(case.programs)))
    calls = [Launch(50, group, (Call("all_reduce", "float32", 50),)) for group in (everyone, everyone[::-1])]
    for rank, program in enumerate(case.programs):
        first, second = calls[::-1] if rank == case.culprit else calls
        program[-1:-1] = [first, between, replace(second, stream=1)]
    verdicts = case.run()
    assert verdicts[-1].proven == proven
    verdict = case.verdict_by_the_clock()
    assert (verdict.cause, verdict.culprits, verdict.proven) == ("deadlock", (case.culprit,), proven)
    case.simulation.wait(STALL_AFTER)
    assert unknown.find(case.simulation.finding().snapshot).waiting == everyone  # were the rest silent


def swapped(random, program, place, owner):
    program[place : place + 2] = program[place : place + 2][::-1]


def left_out(random, program, place, owner):
    del program[place]


def misdirected(random, program, place, owner):
    step = program[place]
    *calls, last = step.calls
    peer = -1 if step.is_collective else random.choice([rank for rank in step.members if rank != owner])
    program[place] = replace(step, calls=(*calls, replace(last, peer=peer)))


@pytest.mark.parametrize("change", [swapped, left_out, misdirected])
def test_any_change_that_hangs_the_job_is_called_a_bug_of_the_job(case, change):
    program = case.programs[case.culprit]
    for _ in range(2):
        places = [place for place, step in enumerate(program[1:-2], 1) if isinstance(step, Launch)]
        change(case.random, program, case.random.choice(places), case.culprit)
    case.run()
    verdict = case.verdict_by_the_clock()
    if all(rank.ending for rank in case.simulation.ranks):
        assert verdict.cause in ("none", "skipped", "mismatch")
    else:
        assert verdict.cause in ("skipped", "mismatch", "deadlock", "died")
