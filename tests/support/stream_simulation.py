"""Generated programs with streams, batches and waits, on modelled GPUs that the real recorder follows by events."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, replace

from fake_cuda import FakeCuda
from simulation import Simulation

from rankwatch import Call, Ending, State
from rankwatch.record import Batches, InFlight, Streams
from rankwatch.record.device import stream_id

STREAMS = 3
_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter")


@dataclass(frozen=True)
class Launch:
    """A call or a batch. It is synchronous, or else `waiter` is made to wait for it `delay` steps later."""

    line: int
    members: tuple
    calls: tuple
    stream: int = 0
    waiter: int | None = None
    delay: int = 0
    batched: bool = False

    @property
    def is_collective(self):
        return self.calls[0].peer < 0


@dataclass(frozen=True)
class StreamWait:
    waiter: int
    stream: int
    is_seen: bool


@dataclass(frozen=True)
class Kernel:
    stream: int
    ends: bool = True


@dataclass(frozen=True)
class Item:
    """The host waits for a stream, unseen."""

    stream: int


def generate(random):
    """Every wait points back in one global order, so no program deadlocks. Overlapped calls may still cross."""
    size = random.randint(3, 5)
    everyone = tuple(range(size))
    groups = [everyone, *{tuple(sorted(random.sample(everyone, random.randint(2, size - 1)))) for _ in range(3)}]
    programs = [[Launch(1, everyone, (Call("all_reduce", "float32", 1),))] for _ in everyone]

    def add(rank, line, members, calls, *, may_be_sync=True, batched=False):
        waiter = None if may_be_sync and random.random() < 0.5 else random.randrange(STREAMS)
        options = (random.randrange(STREAMS), waiter, random.choice((0, 1, 4)), batched)
        programs[rank].append(Launch(line, members, tuple(calls), *options))

    for line in range(2, random.randint(12, 30)):
        members, kind = random.choice(groups), random.random()
        if kind < 0.15:
            source, destination = random.sample(members, 2)
            for rank, op, peer in ((source, "send", destination), (destination, "recv", source)):
                add(rank, line, members, [Call(op, "float32", line, peer=peer)], may_be_sync=False)
        elif kind < 0.3:
            for place, rank in enumerate(members):
                ends = (("recv", members[place - 1]), ("send", members[(place + 1) % len(members)]))
                calls = [Call(op, "float32", line, peer=peer) for op, peer in ends]
                add(rank, line, members, calls, may_be_sync=False, batched=True)
        elif kind < 0.4 and members != everyone:
            for rank in everyone:
                pair = [
                    Launch(line, group, (Call("all_reduce", "float32", line),), 0, 0, 2)
                    for group in (members, everyone)
                ]
                programs[rank] += [one for one in random.sample(pair, 2) if rank in one.members]
        else:
            call = Call(random.choice(_COLLECTIVES), "float32", line)
            for rank in members:
                add(rank, line, members, [call])
        for program in programs:
            one, other = random.sample(range(STREAMS), 2)
            program += random.choice(([], [Kernel(one)], [StreamWait(one, other, random.random() < 0.7)], [Item(one)]))
    for program in programs:
        program.append(Launch(99, everyone, (Call("all_reduce", "float32", 99),)))
    return programs


class StreamSimulation(Simulation):
    """A stream is a queue of steps, each of which says if it is done. With `is_eager` a group has one communicator."""

    def __init__(self, folder, random, programs, use_runtime, *, is_eager):
        self._queues = defaultdict(deque)
        self._started = {}
        self._is_eager = is_eager
        self._met = set()
        self.cuda = FakeCuda(lambda handle, action: self._put(self.cuda.device, handle, action), lambda: self.now)
        use_runtime(self.cuda.runtime)
        super().__init__(folder, random, programs, on_device=True)

    def _put(self, rank, stream, step):
        self._queues[rank, stream].append(step)

    def _mark(self, rank, stream):
        """A step that is done once the stream has got to where it is now."""
        passed = []
        self._put(rank, stream, lambda: passed.append(True))
        return lambda: bool(passed)

    def _step(self, rank, everything):
        self.cuda.device = rank.number
        for (number, _), queue in list(self._queues.items()):
            while number == rank.number and queue and (everything or self._random.random() < 0.5):
                if queue[0]() is False:
                    break
                queue.popleft()
                self._moved = True
        super()._step(rank, everything)

    def _run(self, rank, keys):
        """NCCL's kernel. It ends once each peer has started the same call."""

        def kernel():
            for key, call, _ in keys:
                self._moved |= (rank, key) not in self._started
                self._started[rank, key] = call.count
            return all(self._started.get((peer, key)) == call.count for key, call, peers in keys for peer in peers)

        return kernel

    def _play(self, rank, program):
        recorder, number, groups, counts, last, pending = rank.recorder, rank.number, {}, Counter(), {}, []
        for place, step in enumerate(program):
            if step in ("die", "stall"):
                rank.ending = Ending(self.now, signal="SIGKILL") if step == "die" else None
                return
            if isinstance(step, Kernel):
                self._put(number, step.stream, lambda step=step: step.ends)
            elif isinstance(step, StreamWait):
                self._put(number, step.waiter, self._mark(number, step.stream))
                if step.is_seen:
                    order = Streams(recorder)
                    order.record_event(step, stream_id(step.stream, number))
                    order.wait_event(step, stream_id(step.waiter, number))
            elif isinstance(step, Item):
                is_done = self._mark(number, step.stream)
                while not is_done():
                    yield False
            else:
                if step.members not in groups:
                    groups[step.members] = recorder.declare(str(step.members), step.members)
                flight = self._begin(recorder, groups[step.members], step, number)
                yield True
                yield from self._connect(flight, step, number)
                has_ended = self._launch(number, step, counts, last)
                if step.waiter is None:
                    flight.launched(fence=stream_id(step.stream, number))
                else:
                    flight.launched(lambda has_ended=has_ended: State.FINISHED if has_ended() else None)
                    pending.append((place + step.delay, step.waiter, flight, has_ended))
            yield True
            for entry in [entry for entry in pending if entry[0] <= place or step is program[-1]]:
                pending.remove(entry)
                _, waiter, flight, has_ended = entry
                waited = flight.wait(stream=stream_id(waiter, number), blocks=False)
                self._put(number, waiter, has_ended)
                waited(None, None)
                yield True
        while any(queue for (owner, _), queue in self._queues.items() if owner == number):
            yield False
        recorder.leave()
        yield True
        rank.ending = Ending(self.now, exit_code=0)
        yield True

    def _backend(self, step):
        return "nccl+batch" if step.batched and not self._is_eager else "nccl"

    def _begin(self, recorder, group, step, number):
        flight, is_shared = InFlight(recorder), self._is_eager or step.batched
        code = compile("\n" * (4 * step.line - 1) + "begin(*arguments, **options)", "/job/train.py", "eval")
        for call in step.calls:
            options = {"stream": stream_id(step.stream, number), "batched": step.batched, "shared": is_shared}
            names = {"begin": recorder.begin, "arguments": (group, self._backend(step), replace(call))}
            flight.records.append(eval(code, {**names, "options": {**options, "first": flight.first}}))
            flight.first = flight.records[0]
        return flight

    def _connect(self, flight, step, number):
        """The first call of a channel blocks the host until its peers have made theirs."""
        if step.batched:
            batches = Batches(flight.recorder)
            batches.start()(None, None)
            for record in flight.records:
                batches.add(batches.current(), record)
            batches.end()
        channels = [self._channel(step, call, number) for call in step.calls]
        self._met.update((number, channel) for channel in channels)
        while not all((peer, one) in self._met for one in channels for peer in one[2] or step.members):
            yield False

    def _channel(self, step, call, number):
        return (
            step.members,
            self._backend(step),
            {"send": (number, call.peer), "recv": (call.peer, number)}.get(call.op),
        )

    def _launch(self, number, step, counts, last):
        keys = []
        for call in step.calls:
            counts[channel := self._channel(step, call, number)] += 1
            keys.append(((channel, counts[channel]), call, channel[2] or step.members))
        is_shared = step.is_collective or step.batched or self._is_eager
        communicator = (step.members, None if is_shared else step.calls[0].peer)
        stream = step.stream if step.waiter is None else communicator
        for earlier in (self._mark(number, step.stream), last.get(communicator, lambda: True)):
            self._put(number, stream, earlier)
        self._put(number, stream, self._run(number, keys))
        last[communicator] = self._mark(number, stream)
        return last[communicator]
