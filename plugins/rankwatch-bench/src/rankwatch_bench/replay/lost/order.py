"""Which of a rank's equal calls belongs to which meeting."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from functools import partial

from rankwatch_bench.replay import pairing
from rankwatch_bench.replay.lost.options import Meeting, Options, Signature, signature
from rankwatch_bench.replay.trace import MESSAGES, Call, Trace

_MOST_RETREATS = 20_000


def choose(traces: Sequence[Trace], options: Options) -> list[list[Meeting]]:
    """Each rank's meetings, in the order of its calls."""
    for trace in traces:
        for call, count in Counter(trace.calls).items():
            if len(only := options.of(trace.rank, call)) == 1:
                options.take(trace.rank, call, only[0], count)
    chosen = _messages(traces, options)
    collectives = [[call for call in trace.calls if call.op not in MESSAGES] for trace in traces]
    if any(len(options.left(rank, call)) > 1 for rank, calls in enumerate(collectives) for call in set(calls)):
        walked = _Walk(collectives, options).run()
    else:
        walked = [[options.left(rank, call)[0] for call in calls] for rank, calls in enumerate(collectives)]
    for own, meetings in zip(chosen, map(iter, walked), strict=True):
        own[:] = (meeting or next(meetings) for meeting in own)
    return chosen


def _messages(traces: Sequence[Trace], options: Options) -> list[list[Meeting]]:
    """Any order will run, as no message of such a trace has a certain wait. Peers take turns, as most do."""
    chosen: list[list[Meeting]] = [[()] * len(trace.calls) for trace in traces]
    heard = {
        m for trace in traces for call in set(trace.calls) if call.op == "recv" for m in options.of(trace.rank, call)
    }
    sent: dict[tuple[Meeting, int], deque[Signature]] = defaultdict(deque)

    def misfit(rank: int, call: Call, meeting: Meeting) -> tuple[bool, bool, float]:
        queue, progress = sent[meeting, call.tag], options.progress(rank, call, meeting)
        if call.op == "send":
            return meeting not in heard, False, progress
        return not queue, bool(queue) and queue[0] != signature(call), progress

    for op in MESSAGES:
        for trace, own in zip(traces, chosen, strict=True):
            for index, call in enumerate(trace.calls):
                if call.op != op:
                    continue
                meeting = own[index] = min(options.left(trace.rank, call), key=partial(misfit, trace.rank, call))
                options.take(trace.rank, call, meeting, len(options.of(trace.rank, call)) > 1)
                if op == "send":
                    sent[meeting, call.tag].append(signature(call))
                elif sent[meeting, call.tag]:
                    sent[meeting, call.tag].popleft()
    return chosen


class _Walk:
    """Along all ranks' collectives at once, as if each blocked, and back from a choice that leads nowhere."""

    def __init__(self, calls: Sequence[Sequence[Call]], options: Options) -> None:
        self._calls, self._options = calls, options
        self._chosen: list[list[Meeting]] = [[] for _ in calls]

    def run(self) -> list[list[Meeting]]:
        self._search()
        while waiting := self._waiting():
            # Either a call did not block, or the traces are at odds. The fullest meeting shows how.
            meeting = next(iter(self._ready(waiting)), None) or self._fullest(waiting)
            for rank, _ in meeting:
                if meeting in waiting.get(rank, ()):
                    self._step(rank, meeting)
        return self._chosen

    def _search(self) -> None:
        """It ends at the end of the traces, or else at the furthest place that it reached."""
        path: list[tuple[Meeting, list[Meeting]]] = []
        best: list[Meeting] = []
        depth = furthest = mark = 0
        dead: set[int] = set()  # a place's mark is a sum over its steps, so that their order does not count
        choices = self._ready(self._waiting())
        while len(dead) < _MOST_RETREATS:
            if choices and mark not in dead:
                meeting, *others = choices
                path.append((meeting, others))
                mark, depth = mark + self._mark(meeting), depth + len(meeting)
                for rank, _ in meeting:
                    self._step(rank, meeting)
                choices = self._ready(self._waiting())
                continue
            if not self._waiting():
                return
            if depth > furthest:
                best, furthest = [meeting for meeting, _ in path], depth
            if not path:
                break
            dead.add(mark)
            meeting, choices = path.pop()
            self._undo(meeting)
            mark, depth = mark - self._mark(meeting), depth - len(meeting)
        for meeting, _ in reversed(path):
            self._undo(meeting)
        for meeting in best:
            for rank, _ in meeting:
                self._step(rank, meeting)

    def _head(self, rank: int) -> Call:
        return self._calls[rank][len(self._chosen[rank])]

    def _waiting(self) -> dict[int, list[Meeting]]:
        going = (rank for rank, calls in enumerate(self._calls) if len(self._chosen[rank]) < len(calls))
        return {rank: self._options.left(rank, self._head(rank)) for rank in going}

    def _ready(self, waiting: dict[int, list[Meeting]]) -> list[Meeting]:
        """The meetings that all their members may be at, the largest first; or one that is sure to be."""
        votes = Counter((m, signature(self._head(rank))) for rank, meetings in waiting.items() for m in meetings)
        full = (meeting for (meeting, _), count in votes.items() if count == len(meeting))
        ready = sorted(filter(self._pairs, full), key=len, reverse=True)
        return [meeting for meeting in ready if all(len(waiting[rank]) == 1 for rank, _ in meeting)][:1] or ready

    def _pairs(self, meeting: Meeting) -> bool:
        return pairing.agreed(tuple(self._head(rank) for rank, _ in meeting)) is not None

    def _fullest(self, waiting: dict[int, list[Meeting]]) -> Meeting:
        votes = Counter(meeting for meetings in waiting.values() for meeting in meetings)
        return min(votes, key=lambda meeting: (len(meeting) - votes[meeting], -len(meeting)))

    def _mark(self, meeting: Meeting) -> int:
        return hash(str((meeting, signature(self._head(meeting[0][0])))))

    def _step(self, rank: int, meeting: Meeting) -> None:
        self._count(rank, meeting, 1)
        self._chosen[rank].append(meeting)

    def _undo(self, meeting: Meeting) -> None:
        for rank, _ in meeting:
            self._count(rank, self._chosen[rank].pop(), -1)

    def _count(self, rank: int, meeting: Meeting, times: int) -> None:
        call = self._head(rank)
        self._options.take(rank, call, meeting, times * (len(self._options.of(rank, call)) > 1))
