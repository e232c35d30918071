"""W1 and W2: the cost of running a plan, when the functions themselves do almost nothing."""

from pathlib import Path

import polars as pl
from harness import Apart, beside, faster, folders, take_turns, timed
from labs import kernel, register_graph
from workloads import CHAIN, fan, orders, run_graph, summary

import tabsdata_lab as td

PEERS = {"delta-rs": "delta", "SQLMesh": "sqlmesh", "Dagster": "dagster"}


def into_parquet(folder):
    def store(frame, name):
        frame.sink_parquet(folder / name)
        return pl.scan_parquet(folder / name)

    return store


def floor(graph, seed):
    for folder in folders():
        yield timed(run_graph, graph, seed, into_parquet(folder))


def triggers(lab, graph):
    root, *_, last = graph
    while True:
        yield timed(lab.trigger, root)[0], lab.read(last)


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
            yield seconds, lab.read(last)


def race(graph, repeat, fewer, **more):
    seed = Path("seed.parquet").resolve()

    def with_new_rows(turn, name):
        orders(1_000, turn * 1_000).write_parquet(seed)
        return summary(run_graph(graph, seed, lambda frame, name: frame.collect().lazy()))

    peers = {name: f"peers.{module}.plan" for name, module in PEERS.items()}
    cases = {"the floor": floor, "lab": in_python, **more, **peers}
    cases = {name: Apart(case, graph, seed) for name, case in cases.items()}
    return take_turns(cases, repeat, with_new_rows, fewer)


def measure(small):
    work = "W1, ten chained functions"
    # delta-rs slows down as its log grows, which is W4's subject and not this one's.
    fewer = {"delta-rs": 21, "SQLMesh": 3, "Dagster": 3}
    times = race(CHAIN, 2 if small else 61, fewer, magic=in_a_notebook, sql=in_sql)
    yield beside(work, times, "the floor", 2)
    yield beside("W1, through `%td_trigger` with its widget", times, "the floor", 3, "magic")
    yield beside("W1, as SQL transformers", times, "the floor", ours="sql")
    for peer in PEERS:
        yield faster(work, times, peer, 2.5 if peer == "delta-rs" else None)

    graph = fan(5 if small else 100)
    work = f"W2, {len(graph)} functions"
    times = race(graph, 2 if small else 9, {"delta-rs": 3, "SQLMesh": 1, "Dagster": 1})
    yield beside(work, times, "the floor", 1.5)
    for peer in PEERS:
        yield faster(work, times, peer)
