"""Generated programs, run through the real recorder, journals and rules by a scheduler that a seed controls."""

from dataclasses import dataclass, field, replace
from unittest import mock

from rankwatch import Call, CommTimeout, Ending, State
from rankwatch.journal import spool
from rankwatch.journal.reader import JournalReader
from rankwatch.plugins import IN_RANKS, TOOLS, Plugins
from rankwatch.record import Recorder, threads
from rankwatch.watch.evidence import Evidence, Member, judge_journals

_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce")
_SOURCES = {"/job/train.py": "if rank == root:\n    call()\nelse:\n    call()\n" * 100}
STALL_AFTER = 1000.0


def _raise(message):
    raise AssertionError(message)


RULES = Plugins(TOOLS, _raise).load()


@dataclass(frozen=True)
class Step:
    """A call, with the place in the source that makes it. It is waited for `delay` steps later."""

    line: int
    members: tuple
    call: Call
    delay: int = 0
    by: str = ""
    """A "thread" or the last call's "callback" makes it, or it is a "probe" whose timeout the job catches."""


def generate(random, *, on_device, is_odd=False):
    """Steps that every rank takes in one global order cannot deadlock, on any backend."""
    size = random.randint(3, 6)
    everyone = tuple(range(size))
    groups = [everyone, *{tuple(sorted(random.sample(everyone, random.randint(2, size - 1)))) for _ in range(3)}]
    programs = [[] for _ in everyone]
    for line in range(1, random.randint(10, 30)):
        members, delay = random.choice(groups), random.choice((0, 0, 1, 3))
        if line > 1 and random.random() < 0.3:
            source, destination = random.sample(members, 2)
            tag = 0 if on_device else random.randrange(3)
            for rank, op, peer in ((source, "send", destination), (destination, "recv", source)):
                programs[rank].append(Step(line, members, Call(op, "float32", line, peer=peer, tag=tag), delay))
        else:
            op, members = (random.choice(_COLLECTIVES), members) if line > 1 else ("all_reduce", everyone)
            call = Call(op, "float32", line, root=random.choice(members) if op in ("broadcast", "reduce") else -1)
            for rank in members:
                programs[rank].append(Step(line, members, call, delay))
        if is_odd and random.random() < 0.4:
            _add_an_oddity(random, programs, line, on_device)
    for program in programs:
        program.append(Step(99, everyone, Call("barrier")))
    return programs


def _add_an_oddity(random, programs, line, on_device):
    """What a healthy job may do, and a proof might assume that it does not."""
    everyone = tuple(range(len(programs)))
    first, second, third = random.sample(everyone, 3)
    kind = random.choice(("bytes", "probe") if on_device else ("bytes", "probe", "thread", "callback"))
    if kind == "bytes":
        for rank, program in enumerate(programs):
            tensor = ("uint8", 4 * line) if rank == second else ("float32", line)
            program.append(Step(line, everyone, Call("broadcast", *tensor, root=first)))
    elif kind == "probe":
        programs[first].append(Step(line, (first, second), Call("all_reduce", "float32", 1), by=kind))
    else:  # the first rank waits for the answer to a message that it has yet to send
        pair = tuple(sorted((first, third)))
        for rank in pair:
            programs[rank].append(Step(line, pair, Call("all_reduce", "float32", line), delay=99))
        for rank, op, peer in (
            (first, "send", second),
            (second, "recv", first),
            (second, "send", first),
            (first, "recv", second),
        ):
            call = Call(op, "float32", line, peer=peer, tag=100 + line)
            programs[rank].append(Step(line, everyone, call, by=kind * ((rank, op) == (first, "send"))))


def _size(call):
    return call.count * (1 if call.dtype == "uint8" else 4)


@dataclass(eq=False)
class _Flight:
    step: Step
    rank: int
    key: tuple
    behind: list
    record: object = None
    done: bool = False

    @property
    def has_started(self):
        return all(earlier.done for earlier in self.behind)


@dataclass(eq=False)
class _Rank:
    number: int
    recorder: Recorder
    reader: JournalReader = None
    actions: object = None
    flights: list = field(default_factory=list)
    later: list = field(default_factory=list)
    """Each call that a thread or a callback will make: who, after which flight, and how."""
    ending: Ending = None
    seen: Member = None
    steady_since: float = 0.0


class Simulation:
    """A step "die" or "stall" in a program does just that."""

    def __init__(self, folder, random, programs, *, on_device):
        self.now = 1.0
        self._random, self._on_device = random, on_device
        self._lets_senders_go = random.random() < 0.5
        self._flights = {}
        self._moved = True
        self.ranks = [
            _Rank(n, Recorder(str(folder), Plugins(IN_RANKS, _raise), lambda: self.now)) for n in range(len(programs))
        ]
        for rank, program in zip(self.ranks, programs, strict=True):
            rank.recorder.monitor.start = lambda: None  # the scheduler ticks for it
            rank.recorder.join("simulation", rank.number, len(programs))
            rank.reader = JournalReader(folder, rank.recorder.files.stem.rpartition("/")[2])
            rank.actions = self._play(rank, program)

    def run(self):
        """Yield a verdict for each sweep over the journals, until nothing can move and some sweeps have seen that."""
        for turn in self._schedule():
            if turn:
                self._step(*turn)  # from one line, as this frame is part of every call site
            else:
                yield self.judge()

    def _schedule(self):
        quiet = 0
        while quiet < 5:
            self._moved = False
            for rank in self._random.sample(self.ranks, len(self.ranks)):
                for _ in range(self._random.choice((0, 1, 5, 20))):
                    yield self._random.choice(self.ranks), False
                self.now += self._random.choice((0.001, 0.3, 2.0))
                self._read(rank)
            yield None
            if not self._moved:
                yield from ((rank, True) for rank in self.ranks)
            quiet = 0 if self._moved else quiet + 1
            self.now += 1.0 if quiet else 0.0

    def judge(self):
        return self.finding().verdict

    def finding(self):
        evidence = Evidence(len(self.ranks), tuple(rank.seen for rank in self.ranks), self.now, STALL_AFTER)
        return judge_journals(evidence, {rank.reader.name: rank.reader for rank in self.ranks}, _SOURCES, RULES)

    def wait(self, seconds):
        self.now += seconds
        return list(self.run())[-1]

    def _read(self, rank):
        before = rank.reader.ring.revision
        rank.reader.read()
        if rank.reader.ring.revision != before:
            rank.steady_since = self.now
        rank.seen = Member(
            rank.number, rank.reader.name, 0, steady_for=self.now - rank.steady_since, ending=rank.ending
        )

    def _step(self, rank, everything):
        self.now += 0.001
        choice = self._random.random()
        if everything or choice < 0.3:
            for flight in rank.flights:
                if not flight.done and self._can_finish(flight):
                    flight.done = self._moved = True
        for entry in [*rank.later]:
            if entry[1].done if entry[0] == "callback" else everything:
                rank.later.remove(entry)
                self._moved |= all([*entry[2]])
        if (everything or choice > 0.85) and not rank.ending:
            with (
                mock.patch.object(threads, "free_threads", lambda _: sum(by == "thread" for by, *_ in rank.later)),
                mock.patch.object(spool, "watcher_was_killed", lambda _: False),  # there is none, and looking is slow
            ):
                rank.recorder.monitor.tick()
        if everything or 0.3 <= choice <= 0.85:
            self._moved |= next(rank.actions, False)

    def _can_finish(self, flight):
        call, rank = flight.step.call, flight.rank
        needed = (call.peer,) if call.op in ("send", "recv") else flight.step.members
        if self._lets_senders_go:
            if call.op == "broadcast":
                needed = (call.root,)
            elif call.op == "send" or (call.op == "reduce" and rank != call.root):
                needed = ()
        others = [self._flights.get((peer, flight.key)) for peer in needed]
        fits = (other and other.has_started and _size(other.step.call) == _size(call) for other in others)
        return flight.has_started and all(fits)

    def _play(self, rank, program):
        """Yields whether it got any further."""
        recorder, groups, counts, fenced, pending = rank.recorder, {}, {}, [], []
        for place, step in enumerate(program):
            if step in ("die", "stall"):
                rank.ending = Ending(self.now, signal="SIGKILL") if step == "die" else None
                return
            if step.by == "probe":
                record = recorder.begin(recorder.declare(f"probe {step.line}", step.members), "backend", step.call)
                yield True
                recorder.fail(record, CommTimeout("nobody came"))
                continue
            if step.members not in groups:
                groups[step.members] = recorder.declare(str(step.members), step.members)
            call = step.call
            ends = {"send": (rank.number, call.peer), "recv": (call.peer, rank.number)}.get(call.op)
            channel = (step.members, ends, call.tag)
            counts[channel] = counts.get(channel, 0) + 1
            same_queue = [f for f in rank.flights if (f.step.members, f.step.call.peer) == (step.members, call.peer)]
            flight = _Flight(step, rank.number, (channel, counts[channel]), fenced + same_queue * self._on_device)
            arguments = (groups[step.members], "backend", replace(call))
            line = 4 * step.line - (2 if call.root == rank.number else 0)
            code = compile("\n" * (line - 1) + "begin(*arguments, stream=stream)", "/job/train.py", "eval")
            if step.by:
                if step.by == "callback":
                    recorder.expect_unseen_wait(rank.flights[-1].record)
                rank.later.append((step.by, rank.flights[-1], self._issue(rank, flight, code, arguments)))
                continue
            yield from self._issue(rank, flight, code, arguments)
            pending.append((place + step.delay, flight))
            for entry in [entry for entry in pending if entry[0] <= place or step is program[-1]]:
                pending.remove(entry)
                yield from self._wait(recorder, entry[1], fenced)
        while not all(flight.done for flight in rank.flights):
            yield False
        recorder.leave()
        yield True
        rank.ending = Ending(self.now, exit_code=0)
        yield True

    def _issue(self, rank, flight, code, arguments):
        recorder = rank.recorder
        flight.record = eval(code, {"begin": recorder.begin, "arguments": arguments, "stream": int(self._on_device)})
        yield True
        rank.flights.append(flight)
        self._flights[rank.number, flight.key] = flight
        recorder.started(flight.record, lambda: State.FINISHED if flight.done else None, waits_seen=True)
        yield True

    def _wait(self, recorder, flight, fenced):
        recorder.waiting(flight.record)
        yield True
        if self._on_device:
            recorder.waited(flight.record, fence=1)
            fenced.append(flight)
        else:
            while not flight.done:
                yield False
            recorder.finish(flight.record)
        yield True
