"""The embedding model, which runs on this machine."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl
import xxhash

from tabsdata_lab.connectors.extras import require

FILES = ("tokenizer.json", "onnx/model_quantized.onnx")
_MOST_TOKENS = 128
# Raise it when a text would get another vector from the same files, so that indexes are rebuilt.
_RECIPE = 2


class Model:
    """A sentence-transformers model in ONNX form. Threads may share it."""

    def __init__(self, folder: Path) -> None:
        runtime, tokenizers = load_runtime(), require("tokenizers", "ai")
        self._numpy = require("numpy", "ai")

        vocabulary, weights = (folder / name for name in FILES)
        self.digest = f"{_digest(vocabulary)}{_digest(weights)}-{_RECIPE}"
        tokenizer = tokenizers.Tokenizer.from_file(str(vocabulary))
        tokenizer.truncation = tokenizers.Truncation(max_length=_MOST_TOKENS)
        tokenizer.padding = None
        self._tokenizer = tokenizer.compile()

        options = runtime.SessionOptions()
        options.log_severity_level = 4  # Failures are raised; they need not be printed too.
        # Threads that spin while they wait would take the cores from running plans.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = runtime.InferenceSession(weights, options, ["CPUExecutionProvider"])
        self.width = len(self.embed(["width"])[0])

    def embed(self, texts: Sequence[str]) -> pl.Series:
        """A unit vector for each text. The model reads only a paragraph's worth at a time, so a
        block of several lines gets the mean of theirs, and a text the mean of its blocks'."""
        vectors = [self._unit(sum(map(self._block, text.split("\n\n")))) for text in texts]
        return pl.Series("vector", self._numpy.array(vectors))

    def _block(self, block: str) -> Any:
        return self._unit(sum(map(self._run, block.split("\n"))))

    def _run(self, line: str) -> Any:
        # A batch is no quicker, and in a quantized model it makes each vector depend on the others.
        ids = self._numpy.array([self._tokenizer.encode(line).ids], "int64")
        given = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        return self._unit(self._session.run(None, given)[0][0].mean(axis=0))

    def _unit(self, vector: Any) -> Any:
        return vector / self._numpy.linalg.norm(vector)


def load_runtime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read at import.
    runtime = require("onnxruntime", "ai")
    runtime.disable_telemetry_events()
    return runtime


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
