"""Any correct program gets no verdict, and one injected fault gets its rank, whenever the journals are read."""

import os
from dataclasses import replace
from random import Random

import pytest
from simulation import STALL_AFTER, Simulation, Step, generate

from rankwatch import Call

SEEDS = range(int(os.environ.get("SEEDS", 12)))
pytestmark = [pytest.mark.parametrize("seed", SEEDS), pytest.mark.parametrize("on_device", [False, True])]


def with_fault(tmp_path, seed, on_device, inject, needed=False):
    """`inject` gives the steps that replace one rank's collective on a group of three or more."""
    random = Random(seed)
    programs = generate(random, on_device=on_device)
    culprit = random.randrange(len(programs))
    program = programs[culprit]
    places = [n for n, step in enumerate(program[:-1]) if len(step.members) > 2 and step.call.peer < 0]
    if needed:  # a backend may finish a broadcast or a reduce without this rank, and then nobody waits
        places = [n for n in places if program[n].call.root < 0]
    place = random.choice(places)
    program[place : place + 1] = inject(program[place])
    return culprit, Simulation(tmp_path, random, programs, on_device=on_device)


@pytest.mark.parametrize("is_odd", [False, True], ids=["plain", "with threads, callbacks, caught errors and bytes"])
def test_correct_program_gets_no_verdict(tmp_path, seed, on_device, is_odd):
    random = Random(seed)
    programs = generate(random, on_device=on_device, is_odd=is_odd)
    simulation = Simulation(tmp_path, random, programs, on_device=on_device)
    assert {verdict.cause for verdict in simulation.run()} == {"none"}
    assert all(rank.ending for rank in simulation.ranks)


@pytest.mark.parametrize(
    ("cause", "inject"),
    [
        ("mismatch", lambda step: [replace(step, call=replace(step.call, count=500))]),
        ("skipped", lambda step: [Step(98, step.members, Call("barrier")), step]),
        ("died", lambda step: ["die"]),
    ],
    ids=["another size", "an extra call", "a death"],
)
def test_provable_fault_gets_its_rank(tmp_path, seed, on_device, cause, inject):
    culprit, simulation = with_fault(tmp_path, seed, on_device, inject)
    verdicts = list(simulation.run())
    assert (verdicts[-1].culprits, verdicts[-1].proven) == ((culprit,), True)
    assert verdicts[-1].cause == cause
    assert all(culprit in verdict.culprits for verdict in verdicts if verdict.is_fault)


def test_call_left_out_gets_its_rank(tmp_path, seed, on_device):
    culprit, simulation = with_fault(tmp_path, seed, on_device, lambda step: [], needed=True)
    verdict = list(simulation.run())[-1]
    if on_device and not verdict.is_fault:  # a host that waits unseen, in .item(), might yet make the call
        verdict = simulation.wait(STALL_AFTER)
    assert culprit in verdict.culprits and (verdict.proven or on_device)


def test_stall_gets_its_rank_only_once_the_clock_has_run(tmp_path, seed, on_device):
    culprit, simulation = with_fault(tmp_path, seed, on_device, lambda step: ["stall"])
    assert {verdict.cause for verdict in simulation.run()} == {"none"}
    verdict = simulation.wait(STALL_AFTER)
    assert (verdict.cause, verdict.culprits, verdict.proven) == ("stalled", (culprit,), False)
