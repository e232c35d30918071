"""Which files are new to a source, given those that it has loaded."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime

from tabsdata_lab.connectors.context import LoadedFile, RunContext
from tabsdata_lab.connectors.files.errors import listed
from tabsdata_lab.connectors.files.fetched import Entry, Fetched
from tabsdata_lab.exceptions import SourceConfigurationError, SourceError


class Loads:
    """`identity` gives the name under which a file is remembered, however its path was spelled."""

    def __init__(
        self, context: RunContext, since: datetime | None, identity: Callable[[str], str]
    ) -> None:
        self._context, self._since, self._identity = context, since, identity
        self.are_tracked = since is not None or context.feeds_append
        self._earlier: dict[str, list[LoadedFile]] = {}
        for load in context.loaded_before if self.are_tracked else ():
            # An append table holds every earlier content. Any other table holds only the last.
            if context.feeds_append:
                self._earlier.setdefault(load.path, []).append(load)
            else:
                self._earlier[load.path] = [load]

    def may_be_new(self, entry: Entry) -> bool:
        """As far as a listing tells."""
        if earlier := self._of(entry):
            return all(load.stamp != entry.stamp for load in earlier)
        return self._since is None or entry.modified >= self._since.timestamp()

    def new_among(self, files: list[Fetched], wildcard: bool) -> list[Fetched]:
        new = [f for f in files if all(load.digest != f.digest for load in self._of(f.entry))]
        appends = wildcard and self._context.feeds_append
        if rewritten := [file.name for file in new if appends and self._of(file.entry)]:
            raise SourceError(
                f"{listed(rewritten)} changed after loading, and loading again would append the "
                "same rows twice. Put the earlier content back and save new rows under a new "
                "name, or trigger with reset=True to reload every file."
            )
        return new

    def record(self, files: list[Fetched]) -> None:
        for file in files if self.are_tracked else ():
            stamp = file.entry.stamp if file.entry.settled else ""
            self._context.loaded_now.append(
                LoadedFile(self._identity(file.entry.path), file.digest, stamp)
            )

    def _of(self, entry: Entry) -> list[LoadedFile]:
        return self._earlier.get(self._identity(entry.path), []) if self._earlier else []


def starting_time(given: str | datetime | None) -> datetime | None:
    """The value of `initial_last_modified`."""
    try:
        since = datetime.fromisoformat(given) if isinstance(given, str) else given
        valid = since is None or since.utcoffset() is not None
    except (ValueError, AttributeError):
        valid = False
    if not valid:
        raise SourceConfigurationError(
            f"initial_last_modified is {given!r}. Give a time with its zone, such as "
            "'2025-01-31T00:00:00Z'."
        )
    return since
