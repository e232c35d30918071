"""The embedding model, which runs on this machine."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import polars as pl
import xxhash

from tabsdata_lab.connectors.extras import require

FILES = ("tokenizer.json", "onnx/model.onnx")
_MOST_TOKENS = 128


class Model:
    """A sentence-transformers model in ONNX form. Threads may share it."""

    def __init__(self, folder: Path) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read at import.
        runtime, tokenizers = require("onnxruntime", "ai"), require("tokenizers", "ai")
        runtime.disable_telemetry_events()
        self._numpy = require("numpy", "ai")

        vocabulary, weights = (folder / name for name in FILES)
        self.digest = "".join(_digest(path) for path in (vocabulary, weights))
        tokenizer = tokenizers.Tokenizer.from_file(str(vocabulary))
        tokenizer.truncation = tokenizers.Truncation(max_length=_MOST_TOKENS)
        tokenizer.padding = tokenizers.Padding()
        self._tokenizer = tokenizer.compile()

        options = runtime.SessionOptions()
        options.log_severity_level = 4  # Failures are raised; they need not be printed too.
        # Threads that spin while they wait would take the cores from running plans.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = runtime.InferenceSession(weights, options, ["CPUExecutionProvider"])
        self.width = len(self.embed(["width"])[0])

    def embed(self, texts: Sequence[str]) -> pl.Series:
        """A unit vector for each text. Texts of like length are quickest together."""
        numpy, encoded = self._numpy, self._tokenizer.encode_batch(list(texts))
        mask = numpy.array([each.attention_mask for each in encoded], "int64")
        given = {
            "input_ids": numpy.array([each.ids for each in encoded], "int64"),
            "attention_mask": mask,
            "token_type_ids": numpy.zeros_like(mask),
        }
        inputs = {wanted.name: given[wanted.name] for wanted in self._session.get_inputs()}
        pooled = numpy.einsum("btd,bt->bd", self._session.run(None, inputs)[0], mask.astype("f4"))
        return pl.Series("vector", pooled / numpy.linalg.norm(pooled, axis=1, keepdims=True))


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]
