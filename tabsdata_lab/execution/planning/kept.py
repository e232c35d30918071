"""What a failed plan or a preview keeps, for the plan that continues it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tabsdata_lab.execution.planning.decide import Work
from tabsdata_lab.execution.work import Result, SourceRead
from tabsdata_lab.resources.graph import Graph
from tabsdata_lab.storage.records import Memory, Part, Version


@dataclass
class Kept:
    reads: dict[str, SourceRead] = field(default_factory=dict)  # by publisher
    results: dict[str, Result] = field(default_factory=dict)  # by `signature`
    preview: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {
            "reads": {name: vars(read) for name, read in self.reads.items()},
            "results": {key: result.to_json() for key, result in self.results.items()},
            "preview": self.preview,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Kept:
        return cls(
            {name: SourceRead(**read) for name, read in data.get("reads", {}).items()},
            {key: Result.from_json(result) for key, result in data.get("results", {}).items()},
            data.get("preview", {}),
        )

    def parts(self) -> Iterator[Part]:
        for result in self.results.values():
            for written in result.written.values():
                yield from written.parts


def signature(work: Work, source: SourceRead | None) -> str:
    """Equal for two runs only if they have the same code and are given the same rows."""

    def content(version: Version | None) -> list[str] | None:
        return version and [part.digest for part in version.parts]  # type: ignore[return-value]

    given = (
        work.function.name,
        work.function.digest,
        source and source.slots,
        [(list(map(content, argument.versions)), argument.skip) for argument in work.arguments],
        [(t, content(to.base), to.previous, to.reset) for t, to in work.targets.items()],
    )
    return hashlib.sha256(repr(given).encode()).hexdigest()[:32]


def is_only_copy(
    name: str, read: SourceRead, graph: Graph, memory: Memory, loaded: set[tuple[str, str]]
) -> bool:
    """Whether an accumulating function would miss this batch for good if it were dropped."""
    if name not in graph.feed_accumulators or read.replaceable or read.committed is not None:
        return False
    if read.files:
        return any((path, digest) not in loaded for path, digest, _ in read.files)
    return read.fingerprint is None or read.fingerprint != memory.fingerprint
