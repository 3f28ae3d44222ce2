"""Which of a rank's equal calls belongs to which match."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from functools import partial

from rankwatch_bench.replay import pairing
from rankwatch_bench.replay.lost_groups.candidates import Candidates, Match, Signature, signature
from rankwatch_bench.replay.trace import MESSAGES, Trace, TracedCall

_MOST_BACKTRACKS = 20_000


def choose(traces: Sequence[Trace], candidates: Candidates) -> list[list[Match]]:
    """Each rank's matches, in the order of its calls."""
    for trace in traces:
        for call, count in Counter(trace.calls).items():
            if len(only := candidates.of(trace.rank, call)) == 1:
                candidates.take(trace.rank, call, only[0], count)
    chosen = _messages(traces, candidates)
    collectives = [[call for call in trace.calls if call.op not in MESSAGES] for trace in traces]
    if any(len(candidates.left(rank, call)) > 1 for rank, calls in enumerate(collectives) for call in set(calls)):
        found = _Search(collectives, candidates).run()
    else:
        found = [[candidates.left(rank, call)[0] for call in calls] for rank, calls in enumerate(collectives)]
    for own, matches in zip(chosen, map(iter, found), strict=True):
        own[:] = (match or next(matches) for match in own)
    return chosen


def _messages(traces: Sequence[Trace], candidates: Candidates) -> list[list[Match]]:
    """Any order will run, as no message of such a trace has a certain wait. Peers take turns, as most do."""
    chosen: list[list[Match]] = [[()] * len(trace.calls) for trace in traces]
    expected = {
        m for trace in traces for call in set(trace.calls) if call.op == "recv" for m in candidates.of(trace.rank, call)
    }
    sent: dict[tuple[Match, int], deque[Signature]] = defaultdict(deque)

    def misfit(rank: int, call: TracedCall, match: Match) -> tuple[bool, bool, float]:
        queue, progress = sent[match, call.tag], candidates.progress(rank, call, match)
        if call.op == "send":
            return match not in expected, False, progress
        return not queue, bool(queue) and queue[0] != signature(call), progress

    for op in MESSAGES:
        for trace, own in zip(traces, chosen, strict=True):
            for index, call in enumerate(trace.calls):
                if call.op != op:
                    continue
                match = own[index] = min(candidates.left(trace.rank, call), key=partial(misfit, trace.rank, call))
                candidates.take(trace.rank, call, match, len(candidates.of(trace.rank, call)) > 1)
                if op == "send":
                    sent[match, call.tag].append(signature(call))
                elif sent[match, call.tag]:
                    sent[match, call.tag].popleft()
    return chosen


class _Search:
    """Along all ranks' collectives at once, as if each blocked, and back from a choice that leads nowhere."""

    def __init__(self, calls: Sequence[Sequence[TracedCall]], candidates: Candidates) -> None:
        self._calls, self._options = calls, candidates
        self._chosen: list[list[Match]] = [[] for _ in calls]

    def run(self) -> list[list[Match]]:
        self._search()
        while waiting := self._waiting():
            # Either a call did not block, or the traces do not match. The fullest match shows how.
            match = next(iter(self._ready(waiting)), None) or self._fullest(waiting)
            for rank, _ in match:
                if match in waiting.get(rank, ()):
                    self._step(rank, match)
        return self._chosen

    def _search(self) -> None:
        """It ends at the end of the traces, or else at the furthest place that it reached."""
        path: list[tuple[Match, list[Match]]] = []
        best: list[Match] = []
        depth = furthest = mark = 0
        dead: set[int] = set()  # a place's mark is a sum over its steps, so that their order does not count
        choices = self._ready(self._waiting())
        while len(dead) < _MOST_BACKTRACKS:
            if choices and mark not in dead:
                match, *others = choices
                path.append((match, others))
                mark, depth = mark + self._mark(match), depth + len(match)
                for rank, _ in match:
                    self._step(rank, match)
                choices = self._ready(self._waiting())
                continue
            if not self._waiting():
                return
            if depth > furthest:
                best, furthest = [match for match, _ in path], depth
            if not path:
                break
            dead.add(mark)
            match, choices = path.pop()
            self._undo(match)
            mark, depth = mark - self._mark(match), depth - len(match)
        for match, _ in reversed(path):
            self._undo(match)
        for match in best:
            for rank, _ in match:
                self._step(rank, match)

    def _head(self, rank: int) -> TracedCall:
        return self._calls[rank][len(self._chosen[rank])]

    def _waiting(self) -> dict[int, list[Match]]:
        going = (rank for rank, calls in enumerate(self._calls) if len(self._chosen[rank]) < len(calls))
        return {rank: self._options.left(rank, self._head(rank)) for rank in going}

    def _ready(self, waiting: dict[int, list[Match]]) -> list[Match]:
        """The matches that all their members may be at, the largest first; or one that is sure to be."""
        votes = Counter((m, signature(self._head(rank))) for rank, matches in waiting.items() for m in matches)
        full = (match for (match, _), count in votes.items() if count == len(match))
        ready = sorted(filter(self._pairs, full), key=len, reverse=True)
        return [match for match in ready if all(len(waiting[rank]) == 1 for rank, _ in match)][:1] or ready

    def _pairs(self, match: Match) -> bool:
        return pairing.agreed(tuple(self._head(rank) for rank, _ in match)) is not None

    def _fullest(self, waiting: dict[int, list[Match]]) -> Match:
        votes = Counter(match for matches in waiting.values() for match in matches)
        return min(votes, key=lambda match: (len(match) - votes[match], -len(match)))

    def _mark(self, match: Match) -> int:
        return hash(str((match, signature(self._head(match[0][0])))))

    def _step(self, rank: int, match: Match) -> None:
        self._count(rank, match, 1)
        self._chosen[rank].append(match)

    def _undo(self, match: Match) -> None:
        for rank, _ in match:
            self._count(rank, self._chosen[rank].pop(), -1)

    def _count(self, rank: int, match: Match, times: int) -> None:
        call = self._head(rank)
        self._options.take(rank, call, match, times * (len(self._options.of(rank, call)) > 1))
