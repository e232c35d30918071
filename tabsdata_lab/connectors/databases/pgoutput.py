"""The keys that changed between two snapshots, from the messages of PostgreSQL's `pgoutput`.

The messages are those of protocol version 1: see "Logical Replication Message Formats" in
PostgreSQL's manual.
"""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

_BEGIN = struct.Struct("!xQ8xI")  # where the commit's record starts, and the transaction's id
_INT16, _INT32 = struct.Struct("!H"), struct.Struct("!I")
_B, _R, _I, _U, _D, _NEW, _TEXT = b"BRIUDNt"

Key = tuple[str, ...]


class Snapshot(NamedTuple):
    """As `pg_current_snapshot` gives it: transactions from `xmax` on, or `running`, are unseen."""

    xmax: int
    running: frozenset[int]

    @classmethod
    def parse(cls, text: str) -> Snapshot:
        _, xmax, running = text.split(":")
        return cls(int(xmax), frozenset(map(int, filter(None, running.split(",")))))

    def sees(self, xid: int) -> bool:
        """The log has only the low 32 bits of an id, and they wrap around."""
        distance = (xid - self.xmax + 2**31) % 2**32 - 2**31
        return distance < 0 and self.xmax + distance not in self.running


class Decoder:
    """Counts, for each key, the rows that were added less those that were removed.

    Only the transactions that `now` sees, and `before` did not, count. An update removes its old
    key and adds its new one.

    Attributes:
        position: Where the next read must start: at the first commit that `now` does not see.
        unkeyed: The relations with a change whose key is not in the log.
    """

    def __init__(
        self, keys: Mapping[int, Sequence[str]], before: Snapshot, now: Snapshot, end: int
    ) -> None:
        """`keys` has the key columns of each relation that is wanted, by its OID."""
        self._keys, self._before, self._now = keys, before, now
        self._places: dict[int, list[int]] = {}  # of the key's columns in a relation's tuples
        self._is_wanted = False
        self.position = end
        self.unkeyed: set[int] = set()

    def count(self, messages: Iterable[bytes]) -> dict[int, Counter[Key]]:
        """By relation. Call it with each chunk of the messages, in order."""
        counts: dict[int, Counter[Key]] = {relation: Counter() for relation in self._keys}
        for message in messages:
            kind = message[0]
            if kind == _B:
                commit, xid = _BEGIN.unpack(message)
                if not (is_seen := self._now.sees(xid)):
                    self.position = min(self.position, commit)
                self._is_wanted = is_seen and not self._before.sees(xid)
            elif kind == _R or (kind in (_I, _U, _D) and self._is_wanted):
                if (relation := _INT32.unpack_from(message, 1)[0]) not in counts:
                    continue
                if kind == _R:
                    self._describe(relation, message)
                elif key_counts := self._change(relation, message):
                    for key, count in key_counts:
                        counts[relation][key] += count
                else:
                    self.unkeyed.add(relation)
        return counts

    def _describe(self, relation: int, message: bytes) -> None:
        at = message.index(0, message.index(0, 5) + 1) + 4  # past two names, a setting and a count
        identity = {}
        for place in range(_INT16.unpack_from(message, at - 2)[0]):
            end = message.index(0, at + 1)
            if message[at] & 1:
                identity[message[at + 1 : end].decode()] = place
            at = end + 9
        key = self._keys[relation]
        self._places[relation] = [identity[n] for n in key] if identity.keys() >= {*key} else []

    def _change(self, relation: int, message: bytes) -> list[tuple[Key, int]] | None:
        places = self._places[relation]
        # An update has its old key only if that changed or is stored out of line (TOAST). The new
        # tuple omits a value that is stored so and did not change.
        old, *others = _tuples(message, places)
        if not places or len(old) < len(places):
            return None
        before = tuple(old[place] for place in places)
        if message[0] != _U:
            return [(before, 1 if message[0] == _I else -1)]
        new = old | others[0] if others else old
        return [(before, -1), (tuple(new[place] for place in places), 1)]


def _tuples(message: bytes, places: Sequence[int]) -> Iterator[dict[int, str]]:
    """Of each tuple in a change, the values that it has at these places."""
    at = 5
    while at < len(message):
        is_last, columns = message[at] == _NEW, _INT16.unpack_from(message, at + 1)[0]
        values, at = {}, at + 3
        for place in range(columns):
            at += 1
            if message[at - 1] == _TEXT:
                start = at + 4
                at = start + _INT32.unpack_from(message, at)[0]
                if place in places:
                    values[place] = message[start:at].decode()
            if is_last and len(values) == len(places):
                at = len(message)
                break
        yield values
