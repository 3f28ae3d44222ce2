"""Walks over directed graphs, in linear time and without recursion: a chain of waits can be as long as the job."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

_Node = TypeVar("_Node", bound=Hashable)


def leads_to_a_cycle(successors: Callable[[_Node], Iterable[_Node]]) -> Callable[[_Node], bool]:
    """A test of nodes, which follows each edge at most once however often it is asked."""
    known: dict[_Node, bool] = {}

    def test(start: _Node) -> bool:
        if start in known:
            return known[start]
        known[start] = True  # until it proves a dead end, so that a step back onto the path ends the search
        path = [(start, iter(successors(start)))]
        while path:
            for other in path[-1][1]:
                if other not in known:
                    known[other] = True
                    path.append((other, iter(successors(other))))
                    break
                if known[other]:
                    return True
            else:
                known[path.pop()[0]] = False
        return False

    return test


def components(edges: Mapping[int, Iterable[int]]) -> Iterator[list[int]]:
    """The strongly connected components, each after all that it leads to (Gabow's path-based search)."""
    depth: dict[int, int] = {}  # a node's place in `unplaced`, or -1 once it is in a component
    unplaced: list[int] = []
    starts: list[int] = []
    path: list[tuple[int | None, Iterator[int]]] = [(None, iter(edges))]
    while path:
        node, rest = path[-1]
        for other in rest:
            if other not in depth:
                depth[other] = len(unplaced)
                starts.append(len(unplaced))
                unplaced.append(other)
                path.append((other, iter(edges.get(other, ()))))
                break
            while depth[other] >= 0 and depth[other] < starts[-1]:
                starts.pop()
        else:
            path.pop()
            if node is not None and starts[-1] == depth[node]:
                component = unplaced[starts.pop() :]
                del unplaced[-len(component) :]
                depth.update(dict.fromkeys(component, -1))
                yield component
