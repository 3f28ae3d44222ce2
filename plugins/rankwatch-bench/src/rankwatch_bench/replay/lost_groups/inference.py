"""Giving each call its group, saying how it was found, and refusing where the counts leave a choice."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from rankwatch import ANY
from rankwatch.text import ranks
from rankwatch_bench.errors import BadInput
from rankwatch_bench.replay.lost_groups import order, quotas, same_members
from rankwatch_bench.replay.lost_groups.candidates import (
    Assumption,
    Candidates,
    Match,
    Participant,
    Signature,
    signature,
)
from rankwatch_bench.replay.trace import MESSAGES, Trace, TracedCall, TracedGroup

_DECLARE = "If the job made a group that its traces do not list, declare it with --group RANKS."

_Tally = dict[Participant, Counter[tuple[Match, ...]]]


def infer(traces: Sequence[Trace], groups: Sequence[TracedGroup], assumptions: Sequence[Assumption]) -> str:
    """Give each call its group and sender, and return the caveat for a verdict.

    Where the calls fit no groups it guesses, so that there is a verdict.
    """
    calls = {call for trace in traces for call in set(trace.calls)}
    if not any(map(_is_lost, calls)):
        return ""
    candidates, merges = Candidates(groups, assumptions), {call.op in MESSAGES for call in calls if call.group is None}
    fit = _count(traces, candidates)
    chosen = order.choose(traces, candidates)
    apart = same_members.separate(traces, chosen, candidates) if False in merges else [{}] * len(traces)
    for trace, matches, own in zip(traces, chosen, apart, strict=True):
        placed = {}
        for (call, match), count in Counter(zip(trace.calls, matches, strict=True)).items():
            placed[call, match] = _placed(candidates, call, match, (call.op in MESSAGES) in merges)
            if _is_lost(call):
                trace.notes[_note(candidates, trace.rank, call, match)] += count
        trace.calls = list(map(placed.__getitem__, zip(trace.calls, matches, strict=True)))
        for index, group in own.items():
            trace.calls[index] = trace.calls[index].but(group=group)
    how = "which are inferred" if fit else "and these fit none that is known"
    return f"The traces have lost their calls' groups, {how}. {_DECLARE}" if merges else ""


def _is_lost(call: TracedCall) -> bool:
    return call.group is None or (call.op == "recv" and call.peer == ANY)


def _count(traces: Sequence[Trace], candidates: Candidates) -> bool:
    """Whether all calls fit. The user's assumptions decide only what the traces leave open."""
    found = {key: quotas.solve(calls) for key, calls in _tally(traces, candidates).items()}
    if candidates.assumptions:
        candidates.assume(key for key, answers in found.items() if len(answers or ()) != 1)
        for key, calls in _tally(traces, candidates).items():
            # An assumption that fits none of several answers leaves them all.
            if key in candidates.assumed and ((answers := quotas.solve(calls)) != [] or not found[key]):
                found[key] = answers
    for key, answers in found.items():
        if answers is None or len(answers) > 1:
            raise _ambiguity(traces, candidates, key, answers or [])
        if answers:
            candidates.quotas[key] = answers[0]
    return len(candidates.quotas) == len(found)


def _tally(traces: Sequence[Trace], candidates: Candidates) -> Mapping[Signature, _Tally]:
    made: dict[Signature, _Tally] = defaultdict(lambda: defaultdict(Counter))
    for trace in traces:
        for call, count in Counter(trace.calls).items():
            if not (matches := candidates.of(trace.rank, call)):
                raise BadInput(f"{trace.name(call)} has lost its group, and fits none that is known. {_DECLARE}")
            made[signature(call)][trace.rank, call.op * (call.op in MESSAGES)][matches] += count
    return made


def _ambiguity(
    traces: Sequence[Trace], candidates: Candidates, key: Signature, answers: Sequence[Mapping[Match, int]]
) -> BadInput:
    candidates.assume(())
    differing = {match for answer in answers for match in answer if len({a.get(match) for a in answers}) > 1}
    calls = ((trace, call) for trace in traces for call in dict.fromkeys(trace.calls) if signature(call) == key)
    found = [(trace, call, candidates.of(trace.rank, call)) for trace, call in calls]
    trace, call, matches = max(
        found, key=lambda entry: min(2, len(differing.intersection(entry[2]))) + (len(entry[2]) > 1)
    )
    shown = sorted(matches, key=differing.__contains__, reverse=True)[:4]
    return BadInput(
        f"{trace.name(call)} has lost its {'sender' if call.group else 'group'}, and the traces allow several:"
        f" {'; '.join(ranks(rank for rank, _ in match) for match in shown)}."
        " Say which to take: --assume-group default, or --assume-group RANKS;"
        f" for these calls alone, --assume-group {call.op}:{call.count}=RANKS"
    )


def _placed(candidates: Candidates, call: TracedCall, match: Match, merges: bool) -> TracedCall:
    """With `merges`, a call that knows its group may pair with one that does not, so both take the same stand-in."""
    is_message = call.op in MESSAGES
    group = call.group if call.group and not merges else candidates.world if is_message else candidates.groups[match][0]
    if not is_message:
        return call.but(group=group)
    peer, _ = match[call.op == "send"]
    return call.but(group=group, peer=group.members.index(peer))


def _note(candidates: Candidates, rank: int, call: TracedCall, match: Match) -> str:
    quota = candidates.quotas.get(signature(call))
    if quota is None and len(candidates.of(rank, call)) > 1:
        return "the group or the sender is lost, and is assumed: the other ranks' calls fit none exactly"
    if call.op in MESSAGES:
        lost = "sender of a receive from any rank" if call.peer == ANY else "group of a message"
        return f"the {lost} is lost; the other end is inferred from the calls that can pair with it"
    who = ranks(rank for rank, _ in match)
    if quota and signature(call) in candidates.assumed:
        return f"the group is lost, and is assumed to be {who}, as --assume-group says"
    if quota and sum(option in quota for option in candidates.of(rank, call)) > 1:
        return f"the group is lost; counting shows how many equal calls ran on {who}, and their order is assumed"
    return f"the group is lost, and is inferred: only {who} can have made the call"
