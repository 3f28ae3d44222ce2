"""Finding in the source why one rank reached one call, and the others another."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from rankwatch.diagnose import conditions, source
from rankwatch.diagnose.source import GuardStatement
from rankwatch.stack import Frame, Stack, innermost, readable

DivergenceKind = Literal["added", "skipped", "overran", "branched", "differs"]
"""What the rank did: made an extra call, left one out, stayed longer in a loop, took another branch of one condition,
or differs in a way that the source does not show."""

Reason = Literal["condition", "handler", "loop", "unknown"]
"""The kind of statement that sent it another way. A conditional jump counts as a condition."""


@dataclass(frozen=True)
class Divergence:
    """How and where one rank's way through the program left the others'."""

    rank: int
    kind: DivergenceKind
    reason: Reason
    lines: tuple[Frame | None, ...]
    """The lines to read, most useful first."""
    decided: Frame | None = None
    """The line that only one side ran."""
    deciders: tuple[Frame, ...] = ()
    """The statements that decide whether it runs."""
    is_one_line: bool = False
    """Both sides' calls come from that line, in different rounds of a loop."""


@dataclass(frozen=True)
class Branch:
    """One side's way to its call, from the function in which the two stacks diverge."""

    frames: Stack
    guards: list[GuardStatement]
    """Those that the other side is not under."""
    can_return_early: bool
    """A function that only this side is in can return before the call."""
    can_be_bypassed: bool
    """The same, counting the function that both sides are in."""

    @property
    def conditions(self) -> list[GuardStatement]:
        """Its guards other than loops."""
        return [guard for guard in self.guards if guard.kind != "loop"]

    @property
    def is_only_in_loops(self) -> bool:
        """Whether it has guards, and all are loops."""
        return bool(self.guards) and not self.conditions


def between(
    sources: Mapping[str, str], rank: int, mine: Stack, theirs: Stack, shift: int = 0, *, ran_before: bool = False
) -> Divergence:
    """The divergence of `rank`, which is at the stack `mine`, from the ranks at `theirs`.

    `shift` is positive where the journals show that this rank added calls, negative where it left some out.
    `ran_before` says that this rank has itself been at `theirs`, so that its rank alone cannot have kept it away.
    """
    own, other = _branches(sources, mine, theirs)
    if ran_before:
        other = replace(other, guards=[g for g in other.guards if not (g.test and conditions.is_fixed(g.test))])
    kind: DivergenceKind = next(filter(None, (heuristic(own, other, shift) for heuristic in HEURISTICS)), "differs")
    focus, rest = (other, own) if kind == "skipped" else (own, other)
    if not focus.frames:
        return Divergence(rank, kind, "unknown", (innermost(rest.frames),))
    reason, deciders = _deciders(sources, focus, kind)
    call, entry = focus.frames[-1], focus.frames[0]
    decided = next((frame for frame in focus.frames if deciders and _same_function(frame, deciders[0])), call)
    # A decorator's own lines are the same for all that it wraps.
    is_decorator = decided != call and "(*" in source.line_at(sources, decided)
    lines = (
        call,
        focus.frames[focus.frames.index(decided) + 1] if is_decorator else decided,
        *(deciders if _rank_conditions(focus) else deciders[::-1]),
        entry,
        *rest.frames[-1:],
        *(guard.frame for guard in focus.guards[::-1]),
    )
    return Divergence(rank, kind, reason, lines, decided, tuple(deciders))


def is_for_one_rank(sources: Mapping[str, str], mine: Stack, theirs: Stack) -> bool:
    """Whether a condition such as `rank == 0` keeps every other rank from the call at `mine`."""
    own, other = _branches(sources, mine, theirs)
    if other.conditions:
        return False  # a root's branch and the others' are meant to differ, and either may hold the fault
    return any(guard.test and not guard.branch and conditions.admits_one_rank(guard.test) for guard in own.guards)


def branches_of_one_condition(own: Branch, other: Branch, shift: int) -> DivergenceKind | None:
    """The two calls are in different branches of one statement."""
    is_shared = own.conditions and other.conditions and own.conditions[0].frame == other.conditions[0].frame
    return "branched" if is_shared else None


def condition_on_one_side(own: Branch, other: Branch, shift: int) -> DivergenceKind | None:
    """The conditional call is the odd one. In a loop a shift can be read either way round, and a condition cannot."""
    if bool(own.conditions) == bool(other.conditions):
        return None
    if shift and (shift < 0) == bool(own.conditions):
        return None  # the journals show that both ranks go on to the conditional call
    return "added" if own.conditions else "skipped"


def fewer_calls(own: Branch, other: Branch, shift: int) -> DivergenceKind | None:
    """The journals show that the rank left calls out, or it is at no call at all."""
    return "skipped" if shift < 0 or not own.frames else None


def alone_in_a_loop(own: Branch, other: Branch, shift: int) -> DivergenceKind | None:
    """The rank is in a loop, and nothing guards the others' call."""
    return "overran" if own.is_only_in_loops and not other.guards else None


def early_return_on_one_side(own: Branch, other: Branch, shift: int) -> DivergenceKind | None:
    """The odd call is the one in a function that can return before it."""
    if own.can_return_early == other.can_return_early or not other.frames:
        return None
    return "added" if own.can_return_early else "skipped"


def past_the_others_loop(own: Branch, other: Branch, shift: int) -> DivergenceKind | None:
    """Every rank makes this rank's call, and the others are still in a loop before it."""
    return "skipped" if other.guards and not own.guards and not own.can_be_bypassed else None


def more_calls(own: Branch, other: Branch, shift: int) -> DivergenceKind | None:
    """The journals show that the rank added calls, or the others are at no call at all."""
    return "added" if shift > 0 or not other.frames else None


def order_of_lines(own: Branch, other: Branch, shift: int) -> DivergenceKind | None:
    """Whoever is further down one function has passed the other's call."""
    mine, theirs = own.frames[0], other.frames[0]
    if not _same_function(mine, theirs) or mine == theirs:
        return None
    if mine.line > theirs.line:
        return "skipped"
    return "overran" if own.is_only_in_loops else "added"


HEURISTICS = (
    branches_of_one_condition,
    condition_on_one_side,
    fewer_calls,
    alone_in_a_loop,
    early_return_on_one_side,
    past_the_others_loop,
    more_calls,
    order_of_lines,
)
"""The first that answers gives the kind of a divergence."""


def _deciders(sources: Mapping[str, str], branch: Branch, kind: DivergenceKind) -> tuple[Reason, list[Frame]]:
    """The statements that decide whether a branch's call runs: its conditions, else a jump past it, else its loop."""
    if branch.conditions:
        first = branch.conditions[0]
        frames = dict.fromkeys(guard.frame for guard in (*_rank_conditions(branch)[:1], first))
        return "handler" if first.kind == "handler" else "condition", list(frames)
    # Either this rank jumped past the call, or the others did.
    if kind != "differs" and (jump := max((source.escapes(sources, frame) for frame in branch.frames[::-1]), key=len)):
        return "condition", jump
    return ("loop", [branch.guards[0].frame]) if branch.guards else ("unknown", [])


def _rank_conditions(branch: Branch) -> list[GuardStatement]:
    return [guard for guard in branch.conditions if guard.test and conditions.mentions_rank(guard.test)]


def _same_function(one: Frame, other: Frame) -> bool:
    return (one.file, one.function) == (other.file, other.function)


def _branches(sources: Mapping[str, str], mine: Stack, theirs: Stack) -> tuple[Branch, Branch]:
    mine, theirs, depth = readable(mine), readable(theirs), 0
    while depth < min(len(mine), len(theirs)) - 1 and mine[depth] == theirs[depth]:
        depth += 1
    stacks = (mine[depth:], theirs[depth:])
    own, other = ([guard for frame in stack for guard in source.guards(sources, frame)] for stack in stacks)
    jumps = [[len(source.escapes(sources, frame)) > 1 for frame in stack] for stack in stacks]
    return (
        Branch(stacks[0], [guard for guard in own if guard not in other], any(jumps[0][1:]), any(jumps[0])),
        Branch(stacks[1], [guard for guard in other if guard not in own], any(jumps[1][1:]), any(jumps[1])),
    )
