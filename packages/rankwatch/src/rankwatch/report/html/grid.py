"""Ranks by calls: the channels at fault, aligned by sequence number, and then every rank's last calls."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rankwatch import ops
from rankwatch.diagnose import alignment, wording
from rankwatch.report.html.view import JobView, RankLabel, channel_ranks, kind_of
from rankwatch.task import ANY, CommTask, State
from rankwatch.text import ranks as spell_ranks
from rankwatch.text import spell_labels
from rankwatch.verdict import CallId

_COLUMNS = 6
_LAST_CALLS = 5
_FEW_ROWS = 10
_MOST_ROWS = 20
_MOST_CHANNELS = 3
_ARGUMENTS = {"op": "call", "count": "size", "reduce_op": "reduce op"}
_OUTCOMES = {State.ISSUED: "open", State.STARTED: "open", State.FAILED: "failed", State.ABORTED: "refused"}
_MARKS = {"open": "◔ unfinished", "queued": "✕ queued behind another", "failed": "! failed", "refused": "! refused"}


class GridCell(NamedTuple):
    """What a row's ranks did at one call."""

    style: str = "blank"
    mark: str = ""
    """Says in words what the style says in colour."""
    op: str = ""
    lines: tuple[str, ...] = ()


class GridRow(NamedTuple):
    """Ranks whose calls are alike."""

    who: RankLabel
    state: str
    cells: list[GridCell]


class GridColumn(NamedTuple):
    """The heading over one call."""

    title: str
    note: str = ""


@dataclass(frozen=True)
class Grid:
    """A table of ranks by calls."""

    title: str
    columns: list[GridColumn]
    rows: list[GridRow]
    left_out: str


def focus(view: JobView) -> list[CommTask]:
    """A call on each channel that is worth aligning. The first is the one that the verdict is about."""
    verdict, states = view.verdict, view.snapshot.ranks
    named = [rank for row in verdict.calls[:_MOST_ROWS] for rank in row.ranks[:1] if rank in states]
    tasks = [task for rank in named if (task := _task_of(states[rank].tasks, verdict.call_id))][:1]
    if verdict.is_fault and not tasks:
        involved = (*verdict.culprits[:_MOST_ROWS], *named, *verdict.waiting[:1])
        tasks = [task for rank in involved for task in view.stuck(rank)]
    tasks = [task for task in tasks if task.seq and task.channel and task.channel.group not in view.snapshot.uncounted]
    # Of a job's many groups that are stuck in the same way, one stands for all.
    kinds: dict[Hashable, CommTask] = {}
    for task in [task for task in tasks if not view.culprits.isdisjoint(channel_ranks(task))] or tasks:
        is_few = len(states) <= _FEW_ROWS and not task.is_message
        kinds.setdefault(task.channel if is_few else _step_key(view, task, 1), task)
    return list({task.channel: task for task in kinds.values()}.values())[:_MOST_CHANNELS]


def _task_of(tasks: Sequence[CommTask], call: CallId | None) -> CommTask | None:
    """A rank's latest task in a call. The number rules out nearly all tasks at little cost."""
    if call is None:
        return None
    likely = (task for task in reversed(tasks) if task.seq == call.seq or (not call.seq and task.flow == "create"))
    return next((task for task in likely if CallId.of(task) == call), None)


def aligned(view: JobView, task: CommTask) -> Grid:
    """The calls around a task on its channel, with a column for each sequence number."""
    assert task.channel
    channel, states, members = task.channel, view.snapshot.ranks, channel_ranks(task)
    calls = {rank: states[rank].history.numbered.get(channel, {}) for rank in members if rank in states}
    counts = {rank: states[rank].count(channel) for rank in calls}
    diverged = _divergence_seq(view, task, calls)
    kept = max((next(iter(own)) for own in calls.values() if own), default=1)
    seqs = [
        seq for seq in _window(task.seq, diverged, max(counts.values(), default=0)) if seq >= min(kept, diverged - 1)
    ]
    usual = {seq: _usual(view, [own[seq] for own in calls.values() if seq in own]) for seq in seqs}

    def key(rank: int, depth: int) -> Hashable:
        if rank not in calls:
            return None
        own, shown = calls[rank], seqs if depth > 1 else [task.seq]
        return tuple([_cell_key(view, own[seq], depth) if seq in own else counts[rank] >= seq for seq in shown])

    def cell(ranks: list[int], seq: int) -> GridCell:
        if ranks[0] not in calls:
            return GridCell("blank", "unknown")
        if made := [calls[rank][seq] for rank in ranks if seq in calls[rank]]:
            plain = _cell(view, made, whole=len(made) == len(ranks))
            unlike = {_cell_key(view, one, 1): one for one in made}.values()
            marks = {_difference(view, one, usual[seq], task.seq, diverged) for one in unlike}
            return plain._replace(style="differs", mark=f"≠ {_common(marks, 'some differ')}") if any(marks) else plain
        if counts[ranks[0]] >= seq:
            return GridCell("blank", "no longer kept")
        if not states[ranks[0]].complete:
            return GridCell("blank", "unknown")
        return GridCell("missing", "✕ not called") if seq == task.seq else GridCell()

    groups, left_out = _grouped(view, members, key)
    noun = "message" if task.is_message else "call"
    notes = {diverged: "ranks part here", task.seq: "at fault" if view.verdict.heading else "waited for"}
    rows = [GridRow(view.label(ranks), view.role(ranks[0])[2], [cell(ranks, seq) for seq in seqs]) for ranks in groups]
    title = wording.heading(replace(task, seq=0))
    title += f", messages from {_end(channel.source)} to {_end(channel.destination)}" if task.is_message else ""
    title += f" with tag {channel.tag}" if channel.tag else ""
    return Grid(title, [GridColumn(f"{noun} {seq:,}", notes.get(seq, "")) for seq in seqs], rows, left_out)


def _end(rank: int) -> str:
    return "any rank" if rank == ANY else f"rank {rank}"


def _divergence_seq(view: JobView, task: CommTask, calls: Mapping[int, Mapping[int, CommTask]]) -> int:
    """Where a call that was left out or added first shifted a culprit's calls against the others'."""
    present = [rank for rank, own in calls.items() if task.seq in own]
    mine = next((rank for rank in present if rank in view.culprits), None)
    if view.verdict.cause != "skipped" or task.is_message or mine is None or len(present) < 2 or not task.channel:
        return task.seq
    theirs = min((rank for rank in present if rank != mine), key=lambda rank: rank in view.culprits)
    point = alignment.divergence_point(view.snapshot.ranks[mine], view.snapshot.ranks[theirs], task.channel, task.seq)
    return point.mine.seq if point else task.seq


def _window(seq: int, diverged: int, newest: int) -> list[int]:
    last = seq + (newest > seq)
    early = range(max(1, diverged - 1), min(diverged + 2, last))
    late = [n for n in range(max(1, last - _COLUMNS + 1), last + 1) if n not in early]
    return sorted([*early, *late[len(early) - _COLUMNS :]])


def _usual(view: JobView, tasks: list[CommTask]) -> CommTask | None:
    """The call that most ranks made, culprits aside. In a tie, all are culprits."""
    tasks = [task for task in tasks if task.rank not in view.culprits] or tasks
    arguments = [(task.op, task.dtype, task.count, task.reduce_op, task.root) for task in tasks]
    return tasks[arguments.index(Counter(arguments).most_common(1)[0][0])] if tasks else None


def _difference(view: JobView, task: CommTask, usual: CommTask | None, fault: int, diverged: int) -> str:
    cause, blamed = view.verdict.cause, task.rank in view.culprits
    if usual is None or (task.is_message and task.seq != fault):  # a receive's buffer may rightly be larger
        return ""
    own, other = ops.agreed(task), ops.agreed(usual)
    names = ["op"] if own["op"] != other["op"] else [name for name in own if own[name] != other[name]]
    if names and (blamed or not task.is_message):
        return "another " + " and ".join(_ARGUMENTS.get(name, name) for name in names)
    if blamed and task.seq == fault and cause == "mismatch":
        return "other splits" if task.flow == "pairwise" else "disagrees"
    shifted = blamed and cause == "skipped" and task.seq >= diverged
    return "another line" if shifted and view.where(task.stack) != view.where(usual.stack) else ""


def recent(view: JobView) -> Grid | None:
    """Every rank's last calls. Groups are named by kind and peers by distance, so that a stage's replicas agree."""
    states = view.snapshot.ranks
    tails = {rank: _tail(view, rank) for rank in states}
    width = max(map(len, tails.values()), default=0)

    def key(rank: int, depth: int) -> Hashable:
        tail = tails.get(rank, ())
        return tuple([_step_key(view, task, depth) for task in (tail if depth > 1 else tail[-1:])])

    def cell(ranks: list[int], back: int) -> GridCell:
        made = [tail[-back] for rank in ranks if len(tail := tails.get(rank, ())) >= back]
        return _cell(view, made, whole=len(made) == len(ranks), with_group=True) if made else GridCell()

    if not width:
        return None
    groups, left_out = _grouped(view, view.everyone, key)
    backs = range(width, 0, -1)
    rows = [GridRow(view.label(ranks), view.role(ranks[0])[2], [cell(ranks, n) for n in backs]) for ranks in groups]
    columns = [GridColumn(f"{back - 1} before" if back > 1 else "latest") for back in backs]
    return Grid("Every rank's last calls", columns, rows, left_out)


def _tail(view: JobView, rank: int) -> Sequence[CommTask]:
    """On a device the host runs ahead, so the calls that matter end at the one that is stuck."""
    tasks = view.snapshot.ranks[rank].tasks
    end = len(tasks)
    if view.verdict.is_fault and (stuck := view.stuck(rank)) and stuck[-1].stream:
        end = next(at for at in range(end, 0, -1) if tasks[at - 1] is stuck[-1])
    return tasks[max(0, end - _LAST_CALLS) : end]


def _step_key(view: JobView, task: CommTask, depth: int) -> Hashable:
    """Equal for the same step of the program, on whichever group of its kind."""
    return task.op, task.is_open, kind_of(task.group), depth and view.where(task.stack)


def _cell_key(view: JobView, task: CommTask, depth: int) -> Hashable:
    """What puts two calls at one place of a channel into one cell. At depth 0, only the op and whether it is open."""
    if not depth:
        return task.op, task.is_open
    count = 0 if task.op == "all_to_all" else task.count
    return task.op, task.dtype, count, task.reduce_op, task.root, _outcome(view, task), view.where(task.stack)


def _grouped(view: JobView, ranks: Sequence[int], key: Callable[[int, int], Hashable]) -> tuple[list[list[int]], str]:
    """Rows, compared as deeply as leaves few of them, and what was left out. Culprits first, then the largest."""
    for depth in (2, 1, 0):
        alike: dict[Hashable, list[int]] = {}
        for rank in ranks:
            alike.setdefault((view.role(rank), key(rank, depth)), []).append(rank)
            if len(alike) > _MOST_ROWS and depth:
                break
        else:
            break
    groups = sorted(alike.values(), key=lambda same: (same[0] not in view.badges, -len(same), same[0]))
    blamed = sum(same[0] in view.badges for same in groups)
    # Room is kept for the others, without whom a culprit's calls say nothing.
    first = min(blamed, max(_MOST_ROWS - _FEW_ROWS, _MOST_ROWS - len(groups) + blamed))
    last = blamed + _MOST_ROWS - first
    hidden = [rank for same in (*groups[first:blamed], *groups[last:]) for rank in same]
    left_out = f"Left out: {len(groups) - _MOST_ROWS:,} more rows, with {spell_ranks(hidden)}." if hidden else ""
    return [*groups[:first], *groups[blamed:last]], left_out


def _cell(view: JobView, tasks: list[CommTask], *, whole: bool, with_group: bool = False) -> GridCell:
    """It says only what holds for all of the tasks."""
    first = tasks[0]
    if not whole or any(task.op != first.op for task in tasks):
        return GridCell("varies", "varies")
    arguments = {(task.dtype, task.count, task.reduce_op) for task in tasks}
    ends = {(task.root, task.peer, task.tag) for task in tasks}
    if len(arguments) == len(ends) == 1 and first.op != "new_group":
        spelled = first.spelled.removeprefix(first.op_name)
    else:
        spelled = "sizes vary" if len(arguments) > 1 else first.dtype and f"{first.dtype}[{first.count}]"
        if first.is_message and len(offsets := {task.peer - task.rank for task in tasks}) == 1 and first.peer != ANY:
            spelled += f" {'to' if first.op == 'send' else 'from'} rank{offsets.pop():+}"
    lines = [spelled.strip()]
    if with_group and first.group:
        if all(task.seq == first.seq and task.group and task.group.key == first.group.key for task in tasks):
            lines.append(wording.group_name(first.group) + (f", #{first.seq:,}" if first.seq else ""))
        else:
            lines.append(_common({kind_of(task.group) for task in tasks}, "several groups"))
    lines.append(_common({view.where(task.stack) for task in tasks}, "several lines"))
    labels = {
        name: value
        for name, value in list(first.labels.items())[:8]
        if all(task.labels.get(name) == value for task in tasks)
    }
    lines.append(spell_labels(labels).strip())
    outcome = _common({_outcome(view, task) for task in tasks}, "")
    return GridCell(outcome or "done", _MARKS.get(outcome, ""), first.op_name, tuple(filter(None, lines)))


def _outcome(view: JobView, task: CommTask) -> str:
    return "queued" if id(task) in view.queued else _OUTCOMES.get(task.state, "")


def _common(values: set[str], otherwise: str) -> str:
    return values.pop() if len(values) == 1 else otherwise
