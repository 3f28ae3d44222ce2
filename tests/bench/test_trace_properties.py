"""Random jobs that are right by construction, and the same with one call changed."""

import os
import random
from collections import Counter
from dataclasses import replace

import pytest
from traces import Made, write

from rankwatch_bench.errors import BadInput
from rankwatch_bench.replay import plan
from rankwatch_bench.replay.trace import FaultyTraces
from rankwatch_mpi.plugin import SUPPORT

SEEDS = range(int(os.environ.get("SEEDS", 150)))
OPS = ("all_reduce", "all_reduce", "broadcast", "gather", "all_gather", "all_to_all", "barrier", "message")


def job(chance, *, in_order):
    """All ranks follow one order, or else swap calls of different groups and wait for them later."""
    world = tuple(range(chance.randint(2, 5)))
    groups = {
        tuple(sorted(chance.sample(world, chance.randint(1, len(world) - 1)))) for _ in range(chance.randint(0, 3))
    }
    programs = [[] for _ in world]
    for _ in range(chance.randint(1, 14)):
        op, group, count = chance.choice(OPS), chance.choice([world, *sorted(groups)]), chance.randint(1, 3)
        if op != "message":
            call = Made(op, count, group, chance.choice(group), chance.choice([None, None, 0, 2]))
            for rank in group:
                programs[rank].append(call)
        elif len(group) > 1:
            (sender, receiver), tag = chance.sample(group, 2), chance.randint(0, 1)
            programs[sender].append(Made("send", count, group, receiver, tag=tag))
            programs[receiver].append(Made("recv", count, group, sender, tag=tag))
    for calls in programs:
        if not in_order and len(calls) > 1:
            at = chance.randrange(len(calls) - 1)
            if calls[at].group != calls[at + 1].group:
                calls[at : at + 2] = replace(calls[at + 1], wait=1), replace(calls[at], wait=0)
    return programs, sorted(groups)


def prepared(folder, support=SUPPORT):
    source = plan.Source("et", folder)
    plan.check(traces := plan.read(source), source)
    plan.adapt(traces, support)
    return traces


def assert_runs_to_the_end(traces):
    """A naive executor: a call is over once all of its ranks have made an equal one."""
    made, arrived, keys = [0] * len(traces), {}, []
    for trace in traces:
        seen = Counter()
        keys.append([])
        for call in trace.calls:
            ends = (trace.rank, call.members[call.peer])[:: 1 if call.op == "send" else -1] if call.peer >= 0 else None
            seen[channel := (call.group, ends, call.tag)] += 1
            keys[-1].append(
                (channel, seen[channel], ends or call.op, call.dtype, call.count, call.root, call.reduce_op)
            )

    def is_over(key):
        return len(arrived[key]) == len(key[0][1] or key[0][0].members)

    for _ in range(sum(map(len, keys))):
        for rank, trace in enumerate(traces):
            at = made[rank]
            if at < len(keys[rank]) and all(is_over(keys[rank][i]) for i in range(at) if i + trace.calls[i].wait < at):
                arrived.setdefault(keys[rank][at], set()).add(rank)
                made[rank] += 1
    assert made == list(map(len, keys)) and all(map(is_over, arrived))
    assert all(index + call.wait < len(trace.calls) for trace in traces for index, call in enumerate(trace.calls))


@pytest.mark.parametrize(("nccl", "in_order"), [(True, True), (True, False), (False, True)])
def test_right_job_is_never_blamed_and_its_groups_are_found_or_refused(tmp_path, nccl, in_order):
    refused = 0
    for seed in SEEDS:
        programs, groups = job(chance := random.Random(seed), in_order=in_order)
        if not any(programs):
            continue
        schema = chance.choice(["1.1.0", "1.1.1"]) if nccl else "1.1.1"
        folder = write(tmp_path / str(seed), programs, groups=groups, nccl=nccl, schema=schema)
        try:
            traces = prepared(folder, replace(SUPPORT, tags=bool(seed % 2)))
        except BadInput as error:
            assert not nccl and "the traces allow several" in str(error), seed
            refused += 1
            continue
        except FaultyTraces as fault:
            pytest.fail(f"seed {seed}: {fault}")
        assert_runs_to_the_end(traces)
        for trace, calls in zip(traces, programs, strict=True):
            found = [(call.op, call.members[call.peer] if call.peer >= 0 else call.members) for call in trace.calls]
            truth = [(call.op, call.other if call.op in ("send", "recv") else call.group) for call in calls]
            assert found == truth if nccl else Counter(found) == Counter(truth), seed
    assert refused < len(SEEDS) / 4


@pytest.mark.parametrize("nccl", [True, False])
def test_changed_job_gets_a_verdict_or_runs_to_the_end(tmp_path, nccl):
    causes = Counter()
    for seed in SEEDS:
        programs, groups = job(chance := random.Random(seed), in_order=True)
        if calls := chance.choice(programs):
            at = chance.randrange(len(calls))
            call = calls.pop(at)
            calls[at:at] = chance.choice([[], [call, call], [replace(call, count=7)]])
            if chance.random() < 0.3:
                chance.shuffle(calls)
        try:
            assert_runs_to_the_end(prepared(write(tmp_path / str(seed), programs, groups=groups, nccl=nccl)))
        except FaultyTraces as fault:
            causes[fault.verdict.cause] += 1
        except BadInput:
            causes["refused"] += 1
    assert causes["unknown"] == 0 and causes["skipped"] + causes["mismatch"] + causes["deadlock"] > len(SEEDS) / 2
