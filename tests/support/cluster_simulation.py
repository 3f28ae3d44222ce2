"""Snapshots of a 3D-parallel job of any size, healthy or with one named fault. No process or journal is involved.

snapshot = simulate("skip_dp", 16_384)
assert SCENARIOS["skip_dp"].is_met_by(judge(snapshot, plugins))
"""

import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

from rankwatch import Call, CommTask, Ending, Frame, GroupInfo, Head, Raised, RankState, Snapshot, State, ThreadStack
from rankwatch.ops import signature
from rankwatch.task import Channel, route

TP = 8
CULPRIT = 11
LONG = 100.0
"""More than `stall_after`."""
SOURCE = """\
def step(batch):
    load(batch)
    if batch.has_tp:
        dist.all_reduce(activations, group=tp)
    dist.recv(activations, previous, group=pp)
    dist.send(activations, following, group=pp)
    if batch.has_dp:
        dist.all_reduce(gradients, group=dp)
    if batch.has_default:
        dist.all_reduce(loss)
    dist.all_to_all_single(tokens, routed)
    dist.barrier()

def main():
    dist.init_process_group()
    for batch in batches:
        step(batch)
    dist.destroy_process_group()
"""
_LINES = {"load": 2, "tp": 4, "recv": 5, "send": 6, "dp": 8, "default": 10, "all_to_all": 11, "barrier": 12}
_LINES |= {"init": 15, "destroy": 18}


@cache
def stack(site):
    line, library = _LINES[site], Frame("/env/site-packages/torch/distributed/distributed_c10d.py", 2000, site)
    inner = (Frame("/job/train.py", 17, "main"), Frame("/job/train.py", line, "step"))
    own = (Frame("/job/train.py", 20, "<module>"), *(inner if line < 14 else [replace(inner[0], line=line)]))
    return own if site == "load" else (*own, library)


class Job:
    """Calls are made in one global order. One finishes if all of its ranks make it alike, and none is held up."""

    def __init__(self, size, depth, *, on_device=False):
        stages = next(n for n in (16, 4, 2) if size % (TP * n) == 0 and size >= 3 * TP * n)
        width, self.everyone = size // stages, range(size)
        layout = {
            "tp": [range(first, first + TP) for first in range(0, size, TP)],
            "pp": [range(first, size, width) for first in range(width)],
            "dp": [range(first + n, first + width, TP) for first in range(0, size, width) for n in range(TP)],
        }
        self.world = GroupInfo("default", tuple(self.everyone))
        self.groups = {"default": [self.world]}
        self.groups_of = [[self.world] for _ in self.everyone]
        ordinal = 0
        for kind, spans in layout.items():
            for span in spans:
                ordinal += 1
                group = GroupInfo(str(ordinal), tuple(span), ordinal, description=kind, stack=stack("init"))
                self.groups.setdefault(kind, []).append(group)
                for rank in span:
                    self.groups_of[rank].append(group)
        self.depth, self.on_device, self.now = depth, on_device, 1000.0
        self.tasks, self.heads, self.fields = ([kind() for _ in self.everyone] for kind in (list, dict, dict))
        self.held, self.away = set(), set()

    def meet(self, group, calls, *, finishes=True):
        """`calls` has a site and a Call for each rank that means to come."""
        coming = [rank for rank in calls if rank not in self.away and (self.on_device or rank not in self.held)]
        needed = 2 if any(call.peer >= 0 for _, call in calls.values()) else len(group.members)
        signatures = {id(call): signature(call).encode() for _, call in calls.values()}
        done = finishes and len(coming) == needed and self.held.isdisjoint(coming) and len({*signatures.values()}) == 1
        for rank in coming:
            site, call = calls[rank]
            backend = "" if call.op == "init" else "nccl" if self.on_device else "gloo"
            channel = Channel(group.key, backend, *route(rank, call.op, call.peer, 0))
            seq, digest = self.heads[rank].get(channel, (0, 0))
            head = self.heads[rank][channel] = Head(seq + 1, zlib.crc32(signatures[id(call)], digest))
            index, at = len(self.tasks[rank]) + 1, self.now + rank % 7 * 1e-5
            task = {name: getattr(call, name) for name in Call.__slots__}
            task.update(group=group, backend=backend, seq=head.seq, digest=head.digest, index=index, stack=stack(site))
            task.update(issued_at=at, awaited_at=at, changed_at=self.now + 5e-4 if done else at)
            if not done:
                task.update(state=State.STARTED, blocked=not self.on_device)
                self.held.add(rank)
            if self.on_device:
                task.update(stream=1, holds_stream=True, after=(index - 1,))
            self.tasks[rank].append(CommTask(rank, **task))

    def collective(self, kind, *, site=None, call=None, only=None, but=(), odd=(), finishes=True):
        """On each group of a kind. The ranks in `but` leave it out, and those in `odd` pass another size."""
        usual = (site or kind, call or Call("all_reduce", "float32", 1024, "sum"))
        other = (usual[0], replace(usual[1], count=1000))
        for group in self.groups[kind]:
            ranks = (rank for rank in group.members if rank not in but and (only is None or rank in only))
            self.meet(group, {rank: other if rank in odd else usual for rank in ranks}, finishes=finishes)
        self.now += 0.01

    def pipeline(self):
        for group in self.groups["pp"]:
            for source, destination in pairwise(group.members):
                ends = (("send", source, destination), ("recv", destination, source))
                self.meet(group, {rank: (op, Call(op, "float32", 512, peer=peer)) for op, rank, peer in ends})
        self.now += 0.01

    def step(self, at="", **fault):
        self.collective("tp", **(fault if at == "tp" else {}))
        self.pipeline()
        for kind in ("dp", "default"):
            self.collective(kind, **(fault if at == kind else {}))

    def warm_up(self):
        for _ in range(-(-self.depth // 5)):
            self.step()

    def barrier(self, **how):
        self.collective("default", site="barrier", call=Call("barrier"), **how)

    def end(self, ranks, after=0.0, **how):
        for rank in ranks:
            self.fields[rank]["ending"] = Ending(self.now + after + rank * 1e-6, **how)
        self.away.update(ranks)

    def stall(self, ranks):
        for rank in ranks:
            self.fields[rank]["stacks"] = (ThreadStack(100 + rank, stack("load")),)
        self.away.update(ranks)

    def fail(self, after):
        """Each call that a rank is held in fails, and the rank raises."""
        for rank in self.held:
            last = self.tasks[rank][-1]
            self.tasks[rank][-1] = replace(last, state=State.FAILED, blocked=False, changed_at=self.now + after)
            error = Raised("RuntimeError", "Connection closed by peer", last.stack, from_comm=True)
            self.end([rank], after + 0.1, exit_code=1, raised=error, stack=last.stack)

    def destroy(self, ranks):
        for rank in ranks:
            times = {"issued_at": self.now, "changed_at": self.now, "index": len(self.tasks[rank]) + 1}
            self.tasks[rank].append(CommTask(rank, "destroy", self.world, stack=stack("destroy"), **times))
            self.fields[rank]["closed"] = {group.key: self.now for group in self.groups_of[rank]}
        self.end(ranks, 0.1, exit_code=0)

    def snapshot(self, after, *, without=(), free_threads=0):
        now, states = self.now + after, {}
        for rank in self.everyone:
            if rank not in without:
                seen = {"steady_for": after, "free_threads": int(self.on_device) or free_threads, "polled_at": now}
                tasks, groups = tuple(self.tasks[rank][-self.depth :]), tuple(self.groups_of[rank])
                where = {"host": f"node-{rank // TP}", "pid": 100 + rank}
                states[rank] = RankState(rank, tasks, self.heads[rank], groups, **where, **seen, **self.fields[rank])
        return Snapshot(len(self.everyone), states, now, sources={"/job/train.py": SOURCE})


def _busy(job):
    for kind in ("tp", "dp", "default") * 2 if job.on_device else ("dp",):
        job.collective(kind, finishes=False)
    return job.snapshot(0.05)


def _late(job, after):
    job.stall([CULPRIT])
    job.step()
    return job.snapshot(after)


def _fault(job, **fault):
    job.step(**fault)
    job.step()
    return job.snapshot(LONG if job.on_device else 5.0)


def _killed(job, *, others):
    job.end([CULPRIT], signal="SIGKILL")
    job.step()
    if others == "fail":
        job.fail(1.0)
    elif others == "abort":
        job.end(job.held, 30.0, signal="SIGABRT", native_thread=True)
    elif others in ("are killed", "are told"):
        job.end(job.held, 20.0, signal="SIGTERM")
        for rank in job.held if others == "are told" else ():
            job.fields[rank]["told_to_end_at"] = job.now + 19.0
    return job.snapshot(LONG)


def _raise(job, every):
    error = Raised("ValueError", "bad batch", stack("load"))
    job.end(job.everyone[::every], exit_code=1, raised=error, stack=error.stack)
    job.step()
    return job.snapshot(5.0)


def _stalled_in_default(job, who):
    job.stall(who(len(job.everyone)))
    job.collective("default")
    return job.snapshot(LONG)


def _halves(job, elsewhere):
    first = job.everyone[: len(job.everyone) // 2 + TP]
    if elsewhere == "barrier":
        calls = (("barrier", Call("barrier")), ("default", Call("all_reduce", "float32", 1024, "sum")))
        job.meet(job.world, {rank: calls[rank in first] for rank in job.everyone})
    else:
        job.collective("default", only=first[:-TP])
        job.pipeline()
    return job.snapshot(5.0)


def _out_of_order(job, after, free_threads=0):
    job.collective("default", only={CULPRIT})
    job.collective("dp")
    job.collective("default", but={CULPRIT})
    return job.snapshot(after, free_threads=free_threads)


def _ring(job):
    for rank in job.everyone:
        job.meet(job.world, {rank: ("recv", Call("recv", "float32", 512, peer=(rank - 1) % len(job.everyone)))})
    return job.snapshot(5.0)


def _transport(job, *, failed):
    job.collective("default", finishes=False)
    if failed:
        job.fail(LONG)
    return job.snapshot(LONG + 5.0)


def _leave(job, who, *, destroy=False, exit_code=0):
    ranks = who(len(job.everyone))
    job.destroy(ranks) if destroy else job.end(ranks, exit_code=exit_code)
    job.collective("default")
    return job.snapshot(5.0)


def _unseen(job, who):
    ranks = set(who(len(job.everyone)))
    job.stall(ranks)
    job.collective("default")
    return job.snapshot(LONG, without=ranks)


def _even_splits(job, odd=()):
    usual, other = (Call("all_to_all", "float32", send_splits=(n,), recv_splits=(n,)) for n in (4, 5))
    job.meet(
        job.world, {rank: ("all_to_all", other if rank in odd else usual) for rank in job.everyone}, finishes=False
    )
    return job.snapshot(5.0)


def _uneven_splits(job, odd=()):
    for group in job.groups["dp"]:
        calls = {}
        for rank in group.members:
            sent = tuple((rank + 2 * peer) % 5 + (rank in odd) for peer in group.members)
            expected = tuple((peer + 2 * rank) % 5 for peer in group.members)
            calls[rank] = ("all_to_all", Call("all_to_all", "float32", send_splits=sent, recv_splits=expected))
        job.meet(group, calls, finishes=False)
    return job.snapshot(5.0)


def _init(job):
    job.stall([CULPRIT])
    job.groups_of = [[job.world] for _ in job.everyone]
    job.collective("default", site="init", call=Call("init"))
    return job.snapshot(LONG)


def _nobody(size):
    return ()


def _one(size):
    return (CULPRIT,)


def _third(size):
    return range(0, size, 3)


def _last_half(size):
    return range(size // 2, size)


class Expected(NamedTuple):
    cause: str
    culprits: Callable | None
    """From the job's size. None where the evidence allows several answers."""
    play: Callable
    on_device: bool = False

    def is_met_by(self, verdict):
        named = self.culprits is None or verdict.culprits == tuple(self.culprits(verdict.coverage.expected))
        return verdict.cause == self.cause and named


SCENARIOS = {
    "busy": Expected("none", _nobody, _busy),
    "busy_device": Expected("none", _nobody, _busy, True),
    "waiting": Expected("none", _nobody, partial(_late, after=5.0)),
    "waiting_device": Expected("none", _nobody, partial(_late, after=5.0), True),
    "skip_tp": Expected("skipped", _one, partial(_fault, at="tp", but={CULPRIT})),
    "skip_dp": Expected("skipped", _one, partial(_fault, at="dp", but={CULPRIT})),
    "skip_default": Expected("deadlock", _one, partial(_fault, at="default", but={CULPRIT})),
    "mismatch_tp": Expected("mismatch", _one, partial(_fault, at="tp", odd={CULPRIT})),
    "mismatch_default": Expected("mismatch", _one, partial(_fault, at="default", odd={CULPRIT})),
    "mismatch_device": Expected("mismatch", _one, partial(_fault, at="dp", odd={CULPRIT}), True),
    "killed": Expected("died", _one, partial(_killed, others="wait")),
    "killed_all_fail": Expected("died", _one, partial(_killed, others="fail")),
    "killed_all_abort": Expected("died", _one, partial(_killed, others="abort"), True),
    "killed_all_told": Expected("died", _one, partial(_killed, others="are told")),
    "killed_all_killed": Expected("died", _one, partial(_killed, others="are killed")),
    "many_raise": Expected("died", _third, partial(_raise, every=3)),
    "all_raise": Expected("died", range, partial(_raise, every=1)),
    "stalled_default": Expected("stalled", _one, partial(_stalled_in_default, who=_one)),
    "stalled_chains": Expected("stalled", _one, partial(_late, after=LONG)),
    "stalled_device": Expected("stalled", _one, partial(_late, after=LONG), True),
    "half_stalled": Expected("stalled", _last_half, partial(_stalled_in_default, who=_last_half)),
    "half_in_barrier": Expected("skipped", lambda n: range(n // 2 + TP, n), partial(_halves, elsewhere="barrier")),
    "half_elsewhere": Expected("deadlock", None, partial(_halves, elsewhere="pipeline")),
    "order_host": Expected("skipped", _one, partial(_out_of_order, after=5.0)),
    "order_device": Expected("skipped", _one, partial(_out_of_order, after=5.0), True),
    "order_clock": Expected("skipped", _one, partial(_out_of_order, after=LONG, free_threads=1)),
    "ring": Expected("deadlock", range, _ring),
    "transport": Expected("transport", _nobody, partial(_transport, failed=False)),
    "transport_device": Expected("transport", _nobody, partial(_transport, failed=False), True),
    "transport_failed": Expected("transport", _nobody, partial(_transport, failed=True)),
    "one_exits": Expected("died", _one, partial(_leave, who=_one)),
    "many_exit": Expected("died", _third, partial(_leave, who=_third)),
    "many_exit_1": Expected("died", _third, partial(_leave, who=_third, exit_code=1)),
    "many_destroy": Expected("skipped", _third, partial(_leave, who=_third, destroy=True)),
    "shutdown": Expected("none", _nobody, partial(_leave, who=range, destroy=True)),
    "all_exit_1": Expected("none", _nobody, partial(_leave, who=range, exit_code=1)),
    "node_unseen": Expected("unknown", _nobody, partial(_unseen, who=lambda size: range(TP, 2 * TP))),
    "half_unseen": Expected("unknown", _nobody, partial(_unseen, who=_last_half)),
    "even_splits": Expected("none", _nobody, _even_splits),
    "even_splits_differ": Expected("mismatch", _one, partial(_even_splits, odd={CULPRIT})),
    "uneven_splits": Expected("none", _nobody, _uneven_splits),
    "uneven_splits_differ": Expected("mismatch", _one, partial(_uneven_splits, odd={CULPRIT})),
    "init": Expected("stalled", _one, _init),
}


def simulate(scenario, size, depth=10):
    """`size` is a multiple of 16, from 48. Each rank keeps its last `depth` tasks.

    16,384 ranks are tp 8, pp 16, dp 128; 1,664 are 8, 16, 13; 64 are 8, 2, 4.
    """
    job = Job(size, depth, on_device=SCENARIOS[scenario].on_device)
    if scenario != "init":
        job.warm_up()
    return SCENARIOS[scenario].play(job)
