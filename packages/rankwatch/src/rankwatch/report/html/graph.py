"""The wait-for graph. Boxes hold ranks that wait alike, in layers by their distance from the fault.

Between a rank and those it waits for stands the call, as a vertex with a negative number. That keeps the graph
linear in size when thousands wait for thousands.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rankwatch.diagnose import graphs, wait_graph
from rankwatch.report.html.view import JobView, RankLabel, channel_ranks, kind_of
from rankwatch.task import ANY, Channel, CommTask

WIDTH, HEIGHT = 224, 86
_GAP, _RISE, _MARGIN = 44, 44, 6
_ACROSS = 5
_LAYERS = 5
_MOST_PLACES = 4
"""Of one channel. A rank that waits at a later place is shown waiting for those who have not reached this one."""
_TRANSPORT = -1

Edges = Mapping[int, Sequence[int]]


class Box(NamedTuple):
    """Ranks that wait alike, at a position in the picture."""

    x: int
    y: int
    who: RankLabel
    lines: tuple[str, ...]
    style: str


class Arrow(NamedTuple):
    """A wait between two boxes, as an SVG path."""

    path: str
    style: str
    title: str


@dataclass(frozen=True)
class Graph:
    """The picture of the waits, laid out."""

    width: int
    height: int
    boxes: list[Box]
    arrows: list[Arrow]
    notes: list[str]


def build(view: JobView, fault: CommTask | None) -> Graph | None:
    """The graph, or None where no rank waits. `fault` is the call that the verdict is about."""
    edges = _edges(view, fault) if view.verdict.is_fault else {}
    if not edges:
        return None
    backwards = defaultdict(list)
    for vertex, targets in edges.items():
        for target in targets:
            backwards[target].append(vertex)
    cycles = {vertex: part[0] for part in graphs.components(edges) if len(part) > 1 for vertex in part}
    depths: dict[int, int] = {}
    _assign_depths(depths, backwards, {*view.culprits, *(vertex for vertex in cycles if vertex >= 0)})
    _assign_depths(depths, backwards, [vertex for vertex in backwards if vertex not in edges and vertex not in depths])
    layers = _layers(view, depths, cycles)
    groups = [ranks for layer in layers for ranks in layer]
    box_of = {rank: number for number, ranks in enumerate(groups) for rank in ranks}
    links = _links(edges, backwards, depths, cycles, box_of)
    layers = _ordered_to_avoid_crossings(layers, links, box_of)
    across = max(map(len, layers))
    places = {box_of[ranks[0]]: place for place, ranks in enumerate(layers[0])}
    top = _MARGIN + _RISE * any(abs(places[one] - places[other]) != 1 for one, other in links if one in places)
    boxes = {}
    for depth, layer in enumerate(layers):
        for place, ranks in enumerate(layer):
            x = _MARGIN + (2 * place + across - len(layer)) * (WIDTH + _GAP) // 2
            boxes[box_of[ranks[0]]] = _box(view, ranks, x, top + depth * (HEIGHT + _RISE), cycles)
    arrows = [_arrow(boxes[one], boxes[other], cyclic=cyclic) for (one, other), cyclic in links.items()]
    size = 2 * _MARGIN + across * (WIDTH + _GAP) - _GAP, top + len(layers) * (HEIGHT + _RISE) - _RISE + _MARGIN
    return Graph(*size, list(boxes.values()), arrows, _notes(view, depths, cycles))


def _edges(view: JobView, fault: CommTask | None) -> dict[int, list[int]]:
    snapshot = view.snapshot
    reached = _held_back(view, fault)
    waiters: dict[Channel, list[CommTask]] = defaultdict(list)
    for rank in snapshot.ranks:
        for task in view.stuck(rank):
            channel = task.channel
            if channel and task.seq and channel.group not in snapshot.uncounted and (rank, channel) not in reached:
                unpaired = task.is_message and (task.peer == ANY or wait_graph.takes_any_source(snapshot, channel))
                waiters[channel] += [] if unpaired else [task]
    edges: dict[int, list[int]] = defaultdict(list)
    call = _TRANSPORT
    for channel, tasks in waiters.items():
        counts = [
            (rank, reached.get((rank, channel), state.count(channel)) if (state := snapshot.ranks.get(rank)) else 0)
            for rank in (channel_ranks(tasks[0]) if tasks else ())
        ]
        calls: dict[int, int | None] = {}
        for seq in sorted({task.seq for task in tasks})[:_MOST_PLACES]:
            if absent := [rank for rank, count in counts if count < seq]:
                calls[seq] = call = call - 1
                edges[call] = absent
            else:
                calls[seq] = _TRANSPORT if view.verdict.cause == "transport" else None
        for task in tasks:
            if (vertex := calls[min(task.seq, max(calls))]) is not None:
                edges[task.rank].append(vertex)
    return dict(edges)


def _held_back(view: JobView, fault: CommTask | None) -> dict[tuple[int, Channel | None], int]:
    """How far a rank has really come, where it has made a call that is of no use to the others."""
    reached = {}
    for rank, oldest_open in view.oldest_open.items():
        state = view.snapshot.ranks[rank]
        gone = state.stopped or (state.ending and rank in view.culprits and view.verdict.cause == "died")
        for task in oldest_open:
            if gone or id(task) in view.queued:
                reached[rank, task.channel] = task.seq - 1
    if fault and view.verdict.cause in ("mismatch", "skipped"):
        for rank in view.culprits & view.snapshot.ranks.keys():
            if view.snapshot.ranks[rank].task_at(fault.channel, fault.seq):
                reached[rank, fault.channel] = fault.seq - 1
    return reached


def _assign_depths(depths: dict[int, int], backwards: Edges, roots: Iterable[int]) -> None:
    """Give each rank the number of waits between it and a root. A call has the depth of the nearest rank it needs."""
    queue = sorted(roots)
    depths.update(dict.fromkeys(queue, 0))
    for vertex in queue:
        calls = [call for call in backwards.get(vertex, ()) if call not in depths] if vertex >= 0 else [vertex]
        for call in calls:
            depths[call] = depths[vertex]
            ranks = [rank for rank in backwards[call] if rank not in depths]
            depths.update(dict.fromkeys(ranks, depths[vertex] + 1))
            queue += ranks


def _activity(view: JobView, rank: int) -> tuple[str, str, str]:
    """The call that a rank is in, its group and its line."""
    for task in view.stuck(rank)[:1]:
        return task.op_name, kind_of(task.group), view.where(task.stack)
    state = view.snapshot.ranks.get(rank)
    live = (thread.stack for thread in (state.stacks if state else ()) if thread.main)
    return "", "", view.where(state.ending.stack if state and state.ending else next(live, ()))


def _layers(view: JobView, depths: Mapping[int, int], cycles: Mapping[int, int]) -> list[list[list[int]]]:
    few = sum(vertex >= 0 for vertex in cycles) <= _ACROSS
    alike: list[dict[Hashable, list[int]]] = [{} for _ in range(_LAYERS)]
    for rank in sorted(vertex for vertex in depths if vertex >= _TRANSPORT):
        cyclic = rank in cycles and (rank if few else -1,)
        key = (view.role(rank, _ACROSS - 2), _activity(view, rank), cyclic, rank == _TRANSPORT)
        alike[min(depths[rank], _LAYERS - 1)].setdefault(key, []).append(rank)
    layers = []
    for layer in filter(None, alike):
        groups = sorted(layer.values(), key=lambda same: (same[0] >= 0, same[0] not in view.badges, -len(same)))
        if len(groups) > _ACROSS:  # the smallest share a box, or two if there are culprits among them
            kept = groups[: _ACROSS - 1 - (groups[_ACROSS - 1][0] in view.badges)]
            rest = [rank for same in groups[len(kept) :] for rank in same]
            shared = ([rank for rank in rest if (rank in view.badges) == blamed] for blamed in (True, False))
            groups = [*kept, *filter(None, shared)]
        layers.append(groups)
    return layers


def _links(
    edges: Edges, backwards: Edges, depths: Mapping[int, int], cycles: Mapping[int, int], box_of: Mapping[int, int]
) -> dict[tuple[int, int], bool]:
    """Between boxes: the waits that lead straight towards the fault, and whether each is part of a cycle."""
    links: dict[tuple[int, int], bool] = {}
    for call in (vertex for vertex in backwards if vertex < 0 and depths[vertex] < _LAYERS - 1):
        depth, part = depths[call], cycles.get(call)
        nearest = [rank for rank in edges.get(call, [call]) if depths.get(rank) == depth]
        targets = {(box_of[rank], part is not None and cycles.get(rank) == part) for rank in nearest}
        waiting = [rank for rank in backwards[call] if depths[rank] == depth + 1 or depths[rank] == depth == 0]
        for one, inside in {(box_of[rank], cycles.get(rank) == part) for rank in waiting}:
            for other, cyclic in targets:
                links[one, other] = links.get((one, other), False) or (inside and cyclic)
    return dict(sorted(links.items()))


def _ordered_to_avoid_crossings(
    layers: list[list[list[int]]], links: Iterable[tuple[int, int]], box_of: Mapping[int, int]
) -> list[list[list[int]]]:
    """A cycle's boxes in the order of its waits, and each other box under those that it waits for."""
    rest, top = list(layers[0]), list[list[int]]()
    while rest:
        following = (ranks for ranks in rest if top and (box_of[top[-1][0]], box_of[ranks[0]]) in links)
        top.append(next(following, rest[0]))
        rest.remove(top[-1])
    ordered = [top]
    for layer in layers[1:]:
        above = [box_of[ranks[0]] for ranks in ordered[-1]]
        under = [[at for at, box in enumerate(above) if (box_of[ranks[0]], box) in links] or [0] for ranks in layer]
        ordered.append([ranks for _, ranks in sorted(zip((sum(at) / len(at) for at in under), layer, strict=True))])
    return ordered


def _box(view: JobView, ranks: list[int], x: int, y: int, cycles: Mapping[int, int]) -> Box:
    if ranks == [_TRANSPORT]:
        who = RankLabel("the transport", ", ".join(view.verdict.hosts[:16]), "")
        return Box(x, y, who, ("every member has made the call",), "blamed")
    who, states = view.label(ranks), {view.role(rank)[2] for rank in ranks}
    activities = {_activity(view, rank) for rank in ranks}
    op, group, line = next(iter(activities))
    state = next(iter(states)) if len(states) == 1 else "in several states"
    if len(activities) > 1:
        lines: tuple[str, ...] = (f"{len(activities):,} different calls", state)
    else:
        call = f"{op} on {group}" if group else op
        if len(ranks) == 1 and op and (task := view.stuck(ranks[0])[0]).is_message and task.peer != ANY:
            call = f"{op} {'to' if task.op == 'send' else 'from'} rank {task.peer}"
        lines = (call, line) if view.waiting.issuperset(ranks) else (state, f"in {op}, {line}" if op else line)
    unseen = all(rank not in view.snapshot.ranks for rank in ranks)
    return Box(x, y, who, lines, "blamed" if who.badge else "unseen" if unseen else "cyclic" * (ranks[0] in cycles))


def _arrow(one: Box, other: Box, *, cyclic: bool) -> Arrow:
    start, end, y = one.x + WIDTH // 2, other.x + WIDTH // 2, one.y
    side = 1 if end > start else -1
    if y != other.y:
        start, end, foot = start + (end - start) // 12, end + (start - end) // 7, other.y + HEIGHT + 2
        path = f"M{start} {y}C{start} {y - 22} {end} {foot + 30} {end} {foot + 8}V{foot}"
    elif abs(end - start) == WIDTH + _GAP:
        path = f"M{start + side * WIDTH // 2} {y + HEIGHT // 2 - 12 * side}h{side * (_GAP - 2)}"
    else:
        start, end = (start + 30 * side, end - 30 * side) if start != end else (start - 26, end + 26)
        path = f"M{start} {y}C{start} {y - _RISE - 8} {end} {y - _RISE - 8} {end} {y - 2}"
    style = "cycle" if cyclic else "doubt" if other.style == "unseen" else ""
    return Arrow(path, style, f"{one.who.name} → {other.who.name}")


def _notes(view: JobView, depths: Mapping[int, int], cycles: Mapping[int, int]) -> list[str]:
    notes = []
    if count := len(set(cycles.values())):
        members = sum(vertex >= 0 for vertex in cycles)
        notes.append(f"Thick arrows: {members:,} ranks in {'a cycle' if count == 1 else f'{count:,} separate cycles'}.")
    if max(depths.values()) >= _LAYERS:
        notes.append(f"The last layer holds every rank that is {_LAYERS - 1} or more waits away.")
    if idle := sum(rank not in depths for rank in view.everyone):
        notes.append(f"Left out: {idle:,} of {len(view.everyone):,} ranks, for which the journals show no wait.")
    return notes
