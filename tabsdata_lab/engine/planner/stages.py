"""Ordering a plan's functions, and grouping them into what commits together."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from tabsdata_lab.model.graph import Graph
from tabsdata_lab.model.wiring import Edges, in_order, is_acyclic, reachable


@dataclass(frozen=True)
class Stage:
    """The functions of one collection, or of several in a cycle, or else one subscriber."""

    functions: tuple[str, ...]  # each after those it waits for
    waits: dict[str, set[str]]  # within the stage
    after: frozenset[int]  # the stages that must have committed


def plan_stages(graph: Graph, members: Iterable[str]) -> list[Stage]:
    """Stages, each after those that it depends on."""
    wiring, names = graph.wiring, set(members)
    waits = {name: wiring.waits[name] & names for name in names}
    order = in_order(waits)
    group = _groups(graph, {n: waits[n] | wiring.late_waits.get(n, set()) & names for n in names})
    group_waits: Edges = {group[name]: set() for name in order}
    functions: dict[str, list[str]] = {key: [] for key in group_waits}
    for name in order:
        functions[group[name]].append(name)
        group_waits[group[name]] |= {group[other] for other in waits[name]} - {group[name]}
    index = {key: position for position, key in enumerate(in_order(group_waits))}
    return [
        Stage(
            tuple(functions[key]),
            {name: {w for w in waits[name] if group[w] == key} for name in functions[key]},
            frozenset(index[other] for other in group_waits[key]),
        )
        for key in index
    ]


def _groups(graph: Graph, waits: Edges) -> dict[str, str]:
    group = {
        name: name
        if graph.functions[name].kind == "subscriber"
        else graph.functions[name].collection
        for name in waits
    }
    edges: Edges = {key: set() for key in group.values()}
    for name, others in waits.items():
        edges[group[name]] |= {group[other] for other in others} - {group[name]}
    if is_acyclic(edges):
        return group
    reach = {key: reachable([key], edges.__getitem__) for key in edges}
    leader = {key: min(other for other in reach[key] if key in reach[other]) for key in edges}
    return {name: leader[key] for name, key in group.items()}
