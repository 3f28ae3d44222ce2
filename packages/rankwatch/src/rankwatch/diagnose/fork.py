"""Explaining from the source why one rank reached one call, and the others another."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from rankwatch.diagnose import source, wording
from rankwatch.diagnose.source import Guard
from rankwatch.stack import Frame, Stack, innermost, readable
from rankwatch.verdict import Detail, Site

Kind = Literal["added", "skipped", "overran", "branched", "differs"]

TOGETHER = "Decide this condition on all ranks together, or move the call out of it."
_SAME_STEPS = "Give every rank the same number of steps, or agree on when to stop (for DDP, see Join)."
_IN_ORDER = "Every member of a group must make the same calls on it, in the same order."
_SHARE_ERRORS = "A rank that catches an exception must still make the others' calls, or tell them to stop."


@dataclass(frozen=True)
class Fork:
    kind: Kind
    sites: tuple[Site, ...]
    details: tuple[Detail, ...]
    advice: str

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

    @property
    def conditions(self) -> list[Guard]:
        return [guard for guard in self.guards if guard.kind != "loop"]


def explain(sources: Mapping[str, str], rank: int, mine: Stack, theirs: Stack, shift: int = 0) -> Fork:
    """`shift` is positive where the journals show that this rank added calls, negative where it left some out."""
    own, other = _sides(sources, readable(mine), readable(theirs))
    kind = _kind(own, other, shift)
    focus, rest = (other, own) if kind == "skipped" else (own, other)
    if not focus.frames:
        return Fork(kind, wording.sites([(rank, innermost(rest.frames))]), (), _IN_ORDER)
    deciders = [guard.frame for guard in focus.conditions[:1]]
    advice = _SHARE_ERRORS if deciders and focus.conditions[0].kind == "handler" else TOGETHER
    if not deciders and kind != "differs":
        # Either this rank jumped past the call, or the others did.
        deciders = next(filter(None, (source.escapes(sources, frame) for frame in focus.frames[::-1])), [])
    if not deciders:
        deciders = [guard.frame for guard in focus.guards[-1:]]
        advice = _SAME_STEPS if deciders else _IN_ORDER
    call, entry = focus.frames[-1], focus.frames[0]
    shown = next((frame for frame in focus.frames if deciders and _same_function(frame, deciders[0])), call)
    title = f"Rank {rank} did not run" if kind == "skipped" else f"Rank {rank} ran"
    places = [call, shown, *deciders[::-1], entry, *rest.frames[-1:], *(guard.frame for guard in focus.guards[::-1])]
    detail = source.excerpt(sources, title, shown, deciders or None)
    return Fork(kind, wording.sites((rank, frame) for frame in places), (detail,), advice)


def _same_function(one: Frame, other: Frame) -> bool:
    return (one.file, one.function) == (other.file, other.function)


def _sides(sources: Mapping[str, str], mine: Stack, theirs: Stack) -> tuple[_Side, _Side]:
    depth = 0
    while depth < min(len(mine), len(theirs)) - 1 and mine[depth] == theirs[depth]:
        depth += 1
    stacks = (mine[depth:], theirs[depth:])
    own, other = ([guard for frame in stack for guard in source.guards(sources, frame)] for stack in stacks)
    ways_out = [any(len(source.escapes(sources, frame)) > 1 for frame in stack[1:]) for stack in stacks]
    return (
        _Side(stacks[0], [guard for guard in own if guard not in other], ways_out[0]),
        _Side(stacks[1], [guard for guard in other if guard not in own], ways_out[1]),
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
