"""The vector index: a DuckDB file of digests and vectors, which holds no text.

A file is never changed, only replaced whole. So it is only ever opened to read, DuckDB's lock keeps
nobody out, and a crash leaves the old one. Of two writers the last wins, and either is right.
"""

from __future__ import annotations

import hashlib
import math
import shutil
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import duckdb
import polars as pl

from tabsdata_lab.guides.cache import make_private
from tabsdata_lab.guides.model import Model
from tabsdata_lab.query.database import CONFIG, sealed_cursor

_STEP = 16
_WANTED = pl.Schema({"passage": pl.String, "digest": pl.String})
_UNUSED_SECONDS = 30 * 24 * 3600


class Index:
    """The vectors of one set of passages. With no `path`, they are kept only in memory."""

    def __init__(self, model: Model, path: Path | None) -> None:
        self.problem: str | None = None
        self._model, self._path = model, path
        self._lock = threading.Lock()
        vector = pl.Array(pl.Float32, model.width)
        self._schema = pl.Schema({"digest": pl.String(), "vector": vector})
        self._held = self._schema.to_frame()

    def refresh(self, passages: Sequence[str], seconds: float | None = None) -> pl.DataFrame:
        """Hold these passages and no others, and give each `passage` with its `vector`.

        New ones are embedded in the order given. Those left after `seconds` have no row.
        """
        texts = list(dict.fromkeys(passages))
        wanted = pl.DataFrame([texts, list(map(digest, texts))], _WANTED, orient="col")
        held, deadline = self._held, time.monotonic() + (math.inf if seconds is None else seconds)
        is_current = set(wanted["digest"]) == set(held["digest"])
        if not is_current and self._lock.acquire(timeout=-1 if seconds is None else seconds):
            try:
                held = self._update(wanted, deadline)
            finally:
                self._lock.release()
        return wanted.join(held, on="digest").drop("digest")

    def _update(self, wanted: pl.DataFrame, deadline: float) -> pl.DataFrame:
        stored = self._read()
        known = pl.concat([self._held, stored]).unique("digest")
        parts = [known.join(wanted, on="digest", how="semi")]
        missing = wanted.join(known, on="digest", how="anti", maintain_order="left")
        for step in missing.iter_slices(_STEP):
            parts.append(step.select("digest", self._model.embed(step["passage"].to_list())))
            if time.monotonic() > deadline:
                break
        self._held = pl.concat(parts, rechunk=True)
        if set(self._held["digest"]) != set(stored["digest"]):
            self._write()
        return self._held

    def _read(self) -> pl.DataFrame:
        """Nothing, if the file is missing or damaged. DuckDB checks each block that it reads."""
        if self._path is not None:
            with suppress(duckdb.Error, OSError, UnicodeError):
                with duckdb.connect(self._path, read_only=True, config=CONFIG) as db:
                    stored: pl.DataFrame = db.sql("SELECT digest, vector FROM vectors").pl()
                self._path.touch()
                if stored.schema == self._schema:
                    return stored
        return self._schema.to_frame()

    def _write(self) -> None:
        if self._path is None:
            return
        folder = self._path.parent
        try:
            make_private(folder)
            with tempfile.TemporaryDirectory(dir=folder, suffix=".new") as scratch:
                new = Path(scratch, "index.duckdb")
                with duckdb.connect(new, config=CONFIG) as db:
                    db.register("held", self._held.to_arrow())
                    db.execute("CREATE TABLE vectors AS FROM held")
                new.chmod(0o600)
                new.replace(self._path)
        except (duckdb.Error, OSError) as error:
            self.problem = (
                f"The search index cannot be saved in {folder} ({type(error).__name__}), so each "
                "process builds it again. Set $TDLAB_CACHE to a folder that you can write to."
            )
        else:
            self.problem = None
            _remove_unused(folder)


def similarities(vectors: pl.DataFrame, question: pl.Series) -> dict[str, float]:
    """The cosine of each passage with the question. The scan is exact, so it needs no extension."""
    with sealed_cursor() as cursor:
        cursor.register("vectors", vectors.to_arrow())
        cursor.register("question", question.to_frame().to_arrow())
        query = "SELECT passage, array_inner_product(v.vector, q.vector) FROM vectors v, question q"
        return dict(cursor.execute(query).fetchall())


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def _remove_unused(folder: Path) -> None:
    """The indexes of labs and models that have gone, and what crashed writers left."""
    for path in [*folder.glob("*.duckdb"), *folder.glob("*.new")]:
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _UNUSED_SECONDS:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
