"""The cost of running a plan, when the functions themselves do almost nothing."""

from pathlib import Path

from harness import DOCS, README, Apart, beside, faster, take_turns, timed
from labs import assert_ran, kernel, register_graph
from settings import WORKERS, sink
from workloads import CHAIN, fan, orders, run_graph, summary

import tabsdata_lab as td


def triggers(lab, graph):
    root, *_, last = graph
    while True:
        seconds, plan = timed(lab.trigger, root)
        assert_ran(plan)
        yield seconds, lab.read(last)


def in_python(graph, seed):
    with td.Lab("lab") as lab:
        register_graph(lab, graph, seed)
        yield from triggers(lab, graph)


def in_sql(graph, seed):
    root, *rest = graph
    with td.Lab("lab") as lab:
        register_graph(lab, {root: []}, seed)
        for name in rest:
            query = f"SELECT *, quantity + 1 AS {name} FROM {graph[name][0]}"
            lab.register(td.sql_transformer(query, name))
        yield from triggers(lab, graph)


def in_a_notebook(graph, seed):
    root, *_, last = graph
    with td.Lab("lab") as lab:
        register_graph(lab, graph, seed)
    with kernel(Path.cwd()) as run, td.Lab("lab") as lab:
        run("%load_ext tabsdata_lab")
        run("%td_open lab")
        while True:
            seconds, showed_widget = run(f"%td_trigger {root}")
            assert showed_widget
            assert_ran(lab.plan())
            yield seconds, lab.read(last)


def race(graph, repeat, fewer, **more):
    """`more` adds or replaces cases: a function or its name, and its arguments after the seed."""
    seed = Path("seed.parquet").resolve()

    def with_new_rows(turn, name):
        sink(orders(1_000, turn * 1_000), seed)
        return summary(run_graph(graph, seed, lambda frame, name: frame.collect().lazy()))

    cases = {
        "lab": [in_python],
        "bare polars": ["floors.plan"],
        "delta-rs: zstd": ["peers.delta.plan", "zstd"],
        "delta-rs: snappy": ["peers.delta.plan", "snappy"],
        "SQLMesh": ["peers.sqlmesh.plan"],
        "Dagster": ["peers.dagster.plan"],
        **more,
    }
    cases = {name: Apart(case, graph, seed, *rest) for name, (case, *rest) in cases.items()}
    return take_turns(cases, repeat, with_new_rows, fewer)


def measure(small):
    work = "Ten chained functions"
    # delta-rs slows down as its log grows, which is measured in history.py and not here.
    fewer = {"delta-rs": 21, "SQLMesh": 5, "Dagster": 5}
    times = race(CHAIN, 3 if small else 61, fewer, magic=[in_a_notebook], sql=[in_sql])
    yield beside(work, times, "bare polars", 2, shown=README)
    yield beside(f"{work}, through `%td_trigger` with its widget", times, "bare polars", 3, "magic")
    yield beside(f"{work}, as SQL transformers", times, "bare polars", ours="sql")
    yield faster(work, times, "delta-rs", 2.5, shown=README)
    yield faster(work, times, "SQLMesh", shown=DOCS, note="SQLMesh runs SQL, and keeps no versions")
    yield faster(work, times, "Dagster", shown=DOCS, note="Dagster keeps no versions")

    graph = fan(5 if small else 100)
    work = f"{len(graph)} functions, {len(graph) - 2} of them independent"
    parallel = {
        "bare polars: in threads": ["floors.plan", True],
        "delta-rs: zstd": ["peers.delta.plan", "zstd", True],
        "delta-rs: snappy": ["peers.delta.plan", "snappy", True],
        "SQLMesh": ["peers.sqlmesh.plan", WORKERS],
    }
    times = race(graph, 3 if small else 9, {"delta-rs": 3, "SQLMesh": 3, "Dagster": 3}, **parallel)
    note = "Both may run functions in parallel"
    yield beside(work, times, "bare polars", 1.5, shown=DOCS, note=note)
    yield faster(work, times, "delta-rs", shown=README, note=note)
    yield faster(work, times, "SQLMesh", note=note)
    yield faster(
        work, times, "Dagster", note="The lab runs functions in parallel; Dagster does not"
    )
