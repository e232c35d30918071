"""The one API. Magics, widgets and the command line all call it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from datetime import datetime, timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import polars as pl
import sqlalchemy as sa

from tabsdata_lab.connectors.addresses import check_endpoint
from tabsdata_lab.exceptions import RegistrationError, TabsdataError
from tabsdata_lab.execution.opening import folder_of, open_store
from tabsdata_lab.execution.plan import Plan, runs_frame
from tabsdata_lab.execution.views import run_view
from tabsdata_lab.history import listings, provenance, reading, tagging
from tabsdata_lab.resources.functions import TabsdataFunction
from tabsdata_lab.resources.graph import Graph
from tabsdata_lab.resources.names import DEFAULT_COLLECTION
from tabsdata_lab.resources.references import parse_reference
from tabsdata_lab.security.managing import Connections, Secrets
from tabsdata_lab.storage import plans
from tabsdata_lab.storage.stored import Stored

# What runs plans and queries is imported when it is first used, so that a listing starts quickly.
if TYPE_CHECKING:
    from tabsdata_lab.execution.engine import Engine
    from tabsdata_lab.execution.registration.registering import Registration
    from tabsdata_lab.history.copying import Copied
    from tabsdata_lab.history.vacuuming import Vacuumed
    from tabsdata_lab.history.verifying import Verified
    from tabsdata_lab.query.diff import Diff
    from tabsdata_lab.query.explore import ColumnProfile, Page

Params = Mapping[str, Any] | Sequence[Any] | None


class Lab:
    """Functions and their versioned tables, kept in a folder. It may be shared between threads.

    Args:
        path: The folder, which is made if need be. By default `$TDLAB_PATH`, or else `./.tdlab`.
        storage: Another folder, or an `s3://`, `az://` or `gs://` URL, for the tables' files.
        storage_options: For that bucket, such as its `region`, `endpoint` and credentials.
        catalog: A `postgresql://` URL, or another path for the SQLite file.
        executor: Where functions run: `local`, `dask` or `kubernetes`.
        executor_options: For that executor. The folder remembers these five.
        isolation: `warm` reuses worker processes; `fresh` starts a new one for every run.
        workers: The most runs of one plan at a time. By default 4 to 8, by the number of cores.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        storage: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        catalog: str | os.PathLike[str] | None = None,
        executor: str | None = None,
        executor_options: Mapping[str, Any] | None = None,
        isolation: Literal["warm", "fresh"] = "warm",
        workers: int | None = None,
    ) -> None:
        if isolation not in ("warm", "fresh"):
            raise TabsdataError(f"isolation is {isolation!r}. Choose 'warm' or 'fresh'.")
        _check_counts(workers=workers)
        self.path = folder_of(path)
        self._isolation, self._workers = isolation, workers
        self._store, self._settings = open_store(
            self.path,
            storage=storage,
            storage_options=storage_options,
            catalog=catalog,
            executor=executor,
            executor_options=executor_options,
        )
        self.secrets = Secrets(self._store)
        self.connections = Connections(self._store, check_endpoint)

    # Functions

    def register(
        self,
        fn: TabsdataFunction | str | os.PathLike[str],
        collection: str = DEFAULT_COLLECTION,
        replace: bool = False,
    ) -> Registration | list[Registration]:
        """Save a function, with all that it uses, so that any process can run it. Nothing runs.

        `fn` may also be `"file.py::name"`, or `"file.py"` for all its functions, which gives a
        list. `replace=True` takes tables over from their present writers, and keeps their history.
        """
        from tabsdata_lab.execution.registration import notebooks, registering
        from tabsdata_lab.execution.snapshot.modules import load_functions
        from tabsdata_lab.security.keys import load_key

        if not isinstance(fn, TabsdataFunction | str | os.PathLike):
            raise RegistrationError(
                f"{getattr(fn, '__name__', type(fn).__name__)} cannot be registered as it is. "
                "Decorate it with td.publisher, td.transformer or td.subscriber."
            )
        target = None if isinstance(fn, TabsdataFunction) else os.fspath(fn)
        found = [(fn, None)] if isinstance(fn, TabsdataFunction) else load_functions(os.fspath(fn))
        candidates = [registering.Candidate.of(each, own or collection) for each, own in found]
        done = registering.register(self._store, load_key(), candidates, replace)
        if notebooks.follow(self._store, candidates):
            self._engine.warm()
        return done[0] if target is None or "::" in target else done

    def delete(self, function: str | TabsdataFunction) -> None:
        """Remove a function, and any work owed to it. Its tables and their history stay."""
        from tabsdata_lab.execution.registration import registering

        registering.delete(self._store, _name(function))

    def drop(self, table: str) -> None:
        """Remove, for good, a table that no function writes or reads."""
        from tabsdata_lab.execution.registration import registering

        registering.drop(self._store, table)

    def code(self, function: str, version: int | None = None) -> str:
        """The readable source of a function's current version, or of an earlier one."""
        _check_counts(version=version)
        with self._reading() as (db, graph):
            return str(provenance.code(db, graph, function, version).source)

    def code_versions(self, function: str) -> pl.DataFrame:
        """Each `version` of a function's code, when it was `registered_at`, and if it is `current`."""
        with self._reading() as (db, graph):
            return listings.code_versions(db, graph, function)

    def diff_code(self, function: str, old: int | None = None, new: int | None = None) -> str:
        """A unified diff of two code versions: by default the current one and the one before."""
        _check_counts(old=old, new=new)
        with self._reading() as (db, graph):
            return provenance.diff_code(db, graph, function, old, new)

    def export(self) -> str:
        """The registered functions as the text of a Python module that `register` takes back."""
        from tabsdata_lab.execution.registration.exporting import export
        from tabsdata_lab.security.keys import load_key

        return export(self._store, load_key())

    # Plans

    def trigger(
        self, *names: str | TabsdataFunction, wait: bool = True, reset: bool = False
    ) -> Plan:
        """Run these functions and everything downstream of them. Raises PlanFailed if it waits
        and the plan does not commit. `reset` starts from no state and no earlier output."""
        return self._engine.trigger([_name(name) for name in names], wait, reset)

    def preview(
        self, *names: str | TabsdataFunction, wait: bool = True, reset: bool = False
    ) -> Plan:
        """Run as `trigger` would, with no subscribers and no commit. See the plan's `diffs`."""
        return self._engine.preview([_name(name) for name in names], wait, reset)

    def commit(self, plan: Plan | int | None = None, *, wait: bool = True) -> Plan:
        """Publish the results of a preview, the newest by default, and run the subscribers."""
        return self._engine.commit(None if plan is None else _plan_id(plan), wait)

    def refresh(self, *, wait: bool = True) -> Plan:
        """Run exactly what is stale. A source whose code is unchanged is not read again."""
        return self._engine.refresh(wait)

    def recover(self, plan: Plan | int | None = None, *, wait: bool = True) -> Plan:
        """Finish a failed plan, the newest by default, in a new plan that keeps its results."""
        return self._engine.recover(None if plan is None else _plan_id(plan), wait)

    def cancel(self, plan: Plan | int) -> Plan:
        """Stop a plan, and drop what it holds and what it still owes. Its commits stay."""
        return Plan(self._engine, _plan_id(plan)).cancel()

    def plan(self, id: Plan | int | None = None) -> Plan:
        """A plan by its number, or the newest."""
        with self._reading() as (db, _):
            found = plans.get(db, (plans.last_id(db) or 1) if id is None else _plan_id(id))
        return Plan(self._engine, found.id)

    def debug(self, plan: Plan | int | None = None, function: str | None = None) -> dict[str, Any]:
        """The exact inputs of a failed run, the newest by default, under its parameters' names."""
        with self._reading() as (db, graph):
            name = function and provenance.code_versions(db, graph, function)[0]
            plan_id = None if plan is None else _plan_id(plan)
            return provenance.failed_inputs(db, self._store.folder, plan_id, name)

    # Data

    def read(self, ref: str) -> Any:
        """A version as a TableFrame. A range or a list of versions gives a list of them."""
        reference = parse_reference(ref)
        with self._reading() as (db, graph):
            found = reading.resolve(db, graph, reference, graph.table(reference.name))
        frames = [reading.readable(self._store, version).frame() for version in found]
        return frames if reference.is_many else frames[0]

    @overload
    def sql(
        self,
        query: str,
        params: Params = None,
        *,
        lazy: Literal[False] = False,
        frames: Mapping[str, Any] | None = None,
    ) -> pl.DataFrame: ...

    @overload
    def sql(
        self,
        query: str,
        params: Params = None,
        *,
        lazy: Literal[True],
        frames: Mapping[str, Any] | None = None,
    ) -> pl.LazyFrame: ...

    def sql(
        self,
        query: str,
        params: Params = None,
        *,
        lazy: bool = False,
        frames: Mapping[str, Any] | None = None,
    ) -> pl.DataFrame | pl.LazyFrame:
        """Query any versions with DuckDB. `params` are bound to `$name` or `?`; `frames` can be
        joined by name; `lazy=True` streams a result that is larger than memory."""
        from tabsdata_lab.query.parse import parse_query
        from tabsdata_lab.query.run import run_query

        parsed = parse_query(query, params)
        tables = reading.relations(self._store, parsed.references, frames or {})
        return run_query(parsed, tables, params, lazy=lazy)

    def schema(self, ref: str) -> pl.Schema:
        with self._reading() as (db, graph):
            version = reading.one_version(db, graph, ref)
        return reading.schema_of(self._store, version)

    def page(self, ref: str, offset: int = 0, limit: int = 50, **options: Any) -> Page:
        """Some rows of a version, after `sort`, `filters` and `search`. It is never loaded whole."""
        from tabsdata_lab.query.explore import page

        return page(self._stored(ref), offset=offset, limit=limit, **options)

    def profile(self, ref: str, columns: Sequence[str] | None = None) -> list[ColumnProfile]:
        """Nulls, distinct values, range and a small histogram for each column of a version."""
        from tabsdata_lab.query.explore import profile

        return profile(self._stored(ref), columns)

    def diff(
        self,
        old_ref: str,
        new_ref: str,
        key: str | Sequence[str] | None = None,
        tolerance: float | None = None,
    ) -> Diff:
        """What changed between two versions, by `key` or else by the table's declared key.

        With neither, or with `key=[]`, whole rows are compared and duplicates are counted. Floats
        that differ by no more than `tolerance` count as equal.
        """
        from tabsdata_lab.query.diff import diff_versions

        with self._reading() as (db, graph):
            old, new = (reading.one_version(db, graph, ref) for ref in (old_ref, new_ref))
        columns = reading.key_for(graph, new, key)
        before, after = (reading.readable(self._store, version) for version in (old, new))
        return diff_versions(
            before, after, columns or None, tolerance, unique=old.key == new.key == columns
        )

    # Listings

    def tables(self) -> pl.DataFrame:
        with self._reading() as (db, graph):
            return listings.tables(db, graph)

    def functions(self) -> pl.DataFrame:
        """Each function's `status` is `fresh`, `stale` or `failed`, with the `reason`."""
        with self._reading() as (db, graph):
            return listings.functions(db, graph)

    def versions(self, table: str) -> pl.DataFrame:
        """Every version of a table, oldest first, with those that a vacuum has `removed`."""
        with self._reading() as (db, graph):
            return listings.table_versions(db, graph.table(table))

    def plans(self, limit: int | None = None) -> pl.DataFrame:
        """All plans, or the newest `limit`, oldest first."""
        _check_counts(limit=limit)
        self._engine.reap()
        with self._reading() as (db, _):
            return listings.recent_plans(db, limit)

    def runs(self, function: str, limit: int = 20) -> pl.DataFrame:
        """A function's newest runs with their logs, newest first."""
        _check_counts(limit=limit)
        with self._reading() as (db, graph):
            found = plans.runs_of_function(
                db, provenance.code_versions(db, graph, function)[0], limit
            )
        frame = runs_frame(
            list(map(run_view, found)), plan=pl.Int64, log=pl.String, error=pl.String
        )
        return frame.drop("transaction")

    def schedules(self) -> pl.DataFrame:
        """Each scheduled function, with when it runs next and how many runs it has `missed`."""
        from tabsdata_lab.history.timetable import timetable

        with self._reading() as (db, _):
            return timetable(db)

    def graph(self, name: str | None = None) -> dict[str, list[dict[str, Any]]]:
        """The `functions`, `tables` and `edges` of the lab, or of one table's or function's lineage."""
        with self._reading() as (db, graph):
            return listings.lineage(db, graph, name)

    # History

    def provenance(self, ref: str) -> pl.DataFrame:
        """The plan, code and inputs of a version, and of each that it came from."""
        with self._reading() as (db, graph):
            return provenance.trace(db, reading.one_version(db, graph, ref))

    def tag(self, name: str, replace: bool = False) -> None:
        """Name the present state of the whole lab. A vacuum keeps it."""
        with self._store.catalog.write() as db:
            tagging.tag(db, name, move=replace)

    def untag(self, name: str) -> None:
        with self._store.catalog.write() as db:
            tagging.untag(db, name)

    def tags(self) -> pl.DataFrame:
        with self._reading() as (db, _):
            return tagging.listing(db)

    def restore(
        self, to: str | int | datetime | Plan, tables: str | Sequence[str] | None = None
    ) -> Plan:
        """Go back to a tag, to the end of a plan or to a time, in a new commit.

        Data, incremental state and what each function had consumed come back: for the whole lab,
        or for `tables` with all that is downstream of them. Code stays as it is.
        """
        from tabsdata_lab.history.restoring import restore

        target = to.id if isinstance(to, Plan) else to
        chosen = [tables] if isinstance(tables, str) else tables
        return Plan(self._engine, restore(self._store, target, chosen))

    def vacuum(
        self,
        keep_last: int | None = None,
        older_than: timedelta | datetime | str | None = None,
        dry_run: bool = False,
    ) -> Vacuumed:
        """Remove garbage, and the versions past every limit given that nothing needs."""
        from tabsdata_lab.history.vacuuming import vacuum

        _check_counts(keep_last=keep_last)
        return vacuum(self._store, keep_last, older_than, dry_run)

    def verify(self) -> Verified:
        """Check every part against the catalog. Raises StorageError, naming damaged versions."""
        from tabsdata_lab.history.verifying import verify

        return verify(self._store)

    # The lab itself

    def places(self) -> dict[str, str]:
        """Its `storage`, `catalog` and `executor`, without any credentials."""
        places = {"storage": self._store.folder.label, "catalog": self._store.catalog.label}
        return places | {"executor": self._settings.executor}

    def copy(
        self,
        path: str | os.PathLike[str],
        *,
        storage: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        catalog: str | os.PathLike[str] | None = None,
    ) -> Copied:
        """Copy all its history to the lab that `Lab` would open with these arguments. That must be
        new, or an earlier copy in which nothing has been done."""
        from tabsdata_lab.history.copying import copy

        places = {"storage": storage, "storage_options": storage_options, "catalog": catalog}
        target, _ = open_store(folder_of(path), **places)
        with closing(target.catalog):
            return copy(self._store, target)

    def firing_schedules(self) -> AbstractContextManager[None]:
        """For the length of a `with` block, start plans on schedule, as `tdlab serve` does."""
        return self._engine.firing_schedules()

    def close(self) -> None:
        """Wait for the plans that this object started, and let go of the catalog."""
        if "_engine" in vars(self):
            self._engine.close()
        self._store.catalog.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        with self._reading() as (_, graph):
            return f"<Lab {self.path.name}: {len(graph.functions)} functions, {len(graph.tables)} tables>"

    def __reduce__(self) -> Any:
        raise TypeError("a Lab cannot be saved; declare the tables that you need as inputs")

    @cached_property
    def _engine(self) -> Engine:
        from tabsdata_lab.execution.engine import Engine
        from tabsdata_lab.execution.executors.choosing import choose_executor

        reuse = self._isolation == "warm"
        executor = choose_executor(self._settings, self._store.folder, reuse=reuse)
        return Engine(self, self._store, executor, self._workers or executor.most_at_once)

    @contextmanager
    def _reading(self) -> Iterator[tuple[sa.Connection, Graph]]:
        with self._store.catalog.read() as db:
            yield db, self._store.graph(db)

    def _stored(self, ref: str) -> Stored:
        with self._reading() as (db, graph):
            return reading.readable(self._store, reading.one_version(db, graph, ref))


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (type(count) is not int or not 0 < count < 2**31):
            raise TabsdataError(f"{name} is {count!r}. Give a whole number, 1 or more.")


def _name(function: str | TabsdataFunction) -> str:
    if not isinstance(function, str | TabsdataFunction):
        raise TabsdataError(f"A function is given by its name, not as {type(function).__name__}.")
    return function if isinstance(function, str) else function.name


def _plan_id(plan: Plan | int) -> int:
    if isinstance(plan, Plan):
        return plan.id
    if not str(plan).isdecimal():
        raise TabsdataError(f"A plan is given as a Plan or by its number, not as {plan!r}.")
    return int(plan)
