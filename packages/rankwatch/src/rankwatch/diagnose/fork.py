"""Explaining from the source why one rank reached one call, and the others another."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from rankwatch.diagnose import conditions, source, wording
from rankwatch.diagnose.source import Guard
from rankwatch.stack import Frame, Stack, innermost, readable
from rankwatch.verdict import Detail, Site

Kind = Literal["added", "skipped", "overran", "branched", "differs"]

TOGETHER = "Decide this condition on all ranks together, or move the call out of it."
_SAME_STEPS = "Give every rank the same number of steps, or agree on when to stop (for PyTorch's DDP, see Join)."
_IN_ORDER = "Every member of a group must make the same calls on it, in the same order."
_SHARE_ERRORS = "A rank that catches an exception must still make the others' calls, or tell them to stop."


@dataclass(frozen=True)
class Fork:
    kind: Kind
    sites: tuple[Site, ...]
    details: tuple[Detail, ...]
    advice: str

    @property
    def is_explained(self) -> bool:
        """Whether the source shows a condition, jump or loop that can have parted the ranks."""
        return self.advice != _IN_ORDER

    def verb(self, call: str) -> str:
        return {
            "added": f"made an extra {call}",
            "skipped": f"skipped a {call}",
            "overran": "stayed in a loop that the others had left",
        }.get(self.kind, f"made a different {call}")


@dataclass(frozen=True)
class _Side:
    frames: Stack
    """From the function in which the two stacks part, inwards."""
    guards: list[Guard]
    """Those that the other side is not under."""
    has_way_out: bool
    """A function that only this side is in can return before the call."""
    can_be_passed: bool
    """So can one that both are in."""

    @property
    def conditions(self) -> list[Guard]:
        return [guard for guard in self.guards if guard.kind != "loop"]


def explain(
    sources: Mapping[str, str], rank: int, mine: Stack, theirs: Stack, shift: int = 0, *, ran_before: bool = False
) -> Fork:
    """`shift` is positive where the journals show that this rank added calls, negative where it left some out.

    `ran_before` says that this rank has itself been at `theirs`, so that its rank alone cannot have kept it away.
    """
    own, other = _sides(sources, readable(mine), readable(theirs))
    if ran_before:
        other = replace(other, guards=[g for g in other.guards if not (g.test and conditions.is_fixed(g.test))])
    kind = _kind(own, other, shift)
    focus, rest = (other, own) if kind == "skipped" else (own, other)
    if not focus.frames:
        return Fork(kind, wording.sites([(rank, innermost(rest.frames))]), (), _IN_ORDER)
    by_rank = [guard for guard in focus.conditions if guard.test and conditions.mentions_rank(guard.test)]
    deciders = list(dict.fromkeys(guard.frame for guard in (*by_rank[:1], *focus.conditions[:1])))
    advice = _SHARE_ERRORS if deciders and focus.conditions[0].kind == "handler" else TOGETHER
    if not deciders and kind != "differs":
        # Either this rank jumped past the call, or the others did.
        deciders = max((source.escapes(sources, frame) for frame in focus.frames[::-1]), key=len)
    if not deciders:
        deciders = [guard.frame for guard in focus.guards[:1]]
        advice = _SAME_STEPS if deciders else _IN_ORDER
    call, entry = focus.frames[-1], focus.frames[0]
    shown = next((frame for frame in focus.frames if deciders and _same_function(frame, deciders[0])), call)
    title = f"Rank {rank} did not run" if kind == "skipped" else f"Rank {rank} ran"
    # A decorator's own lines are the same for all that it wraps.
    wraps = shown != call and "(*" in source.line_at(sources, shown)
    places = [call, focus.frames[focus.frames.index(shown) + 1] if wraps else shown]
    places += [*(deciders if by_rank else deciders[::-1]), entry, *rest.frames[-1:]]
    places += (guard.frame for guard in focus.guards[::-1])
    detail = source.excerpt(sources, title, shown, deciders or None)
    return Fork(kind, wording.sites((rank, frame) for frame in places), (detail,), advice)


def is_alone(sources: Mapping[str, str], mine: Stack, theirs: Stack) -> bool:
    """Whether a condition such as `rank == 0` keeps every other rank from this call."""
    own, other = _sides(sources, readable(mine), readable(theirs))
    if other.conditions:
        return False  # a root's branch and the others' are meant to differ, and either may hold the fault
    return any(guard.test and not guard.branch and conditions.admits_one_rank(guard.test) for guard in own.guards)


def _same_function(one: Frame, other: Frame) -> bool:
    return (one.file, one.function) == (other.file, other.function)


def _sides(sources: Mapping[str, str], mine: Stack, theirs: Stack) -> tuple[_Side, _Side]:
    depth = 0
    while depth < min(len(mine), len(theirs)) - 1 and mine[depth] == theirs[depth]:
        depth += 1
    stacks = (mine[depth:], theirs[depth:])
    own, other = ([guard for frame in stack for guard in source.guards(sources, frame)] for stack in stacks)
    jumps = [[len(source.escapes(sources, frame)) > 1 for frame in stack] for stack in stacks]
    return (
        _Side(stacks[0], [guard for guard in own if guard not in other], any(jumps[0][1:]), any(jumps[0])),
        _Side(stacks[1], [guard for guard in other if guard not in own], any(jumps[1][1:]), any(jumps[1])),
    )


def _kind(own: _Side, other: _Side, shift: int) -> Kind:
    if own.conditions and other.conditions and own.conditions[0].frame == other.conditions[0].frame:
        return "branched"
    # In a loop, a shift can be read either way round; a condition on one side only cannot.
    if bool(own.conditions) != bool(other.conditions) and not (shift and _comes_later(own, other, shift)):
        return "added" if own.conditions else "skipped"
    if shift < 0 or not own.frames:
        return "skipped"
    if own.guards and not own.conditions and not other.guards:
        return "overran"
    if own.has_way_out != other.has_way_out and other.frames:
        return "added" if own.has_way_out else "skipped"
    if other.guards and not own.guards and not own.can_be_passed:
        return "skipped"  # every rank makes this call, and the others are still in a loop before it
    if shift > 0 or not other.frames:
        return "added"
    if _same_function(own.frames[0], other.frames[0]) and own.frames[0] != other.frames[0]:
        # Whoever is further down the function has passed the other's call.
        if own.frames[0].line > other.frames[0].line:
            return "skipped"
        return "overran" if own.guards and not own.conditions else "added"
    return "differs"


def _comes_later(own: _Side, other: _Side, shift: int) -> bool:
    """Whether the journals show that the side with the condition is the one that both ranks go on to."""
    return (shift < 0) == bool(own.conditions)
