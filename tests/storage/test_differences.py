from collections import Counter
from itertools import count, pairwise

import polars as pl
from hypothesis import given, settings
from hypothesis import strategies as st

from tabsdata_lab.storage import patches
from tabsdata_lab.storage.differences import differences
from tabsdata_lab.storage.patches import Files

PARTS = {"empty": [], "a": [0, 1, 2], "b": [3], "c": [4, 5]}
OFFSETS = {"empty": 0, "a": 0, "b": 3, "c": 4}
SERIAL = count()


@settings(max_examples=30, deadline=None)
@given(st.data())
def test_they_are_those_between_the_rows(tmp_path_factory, data):
    """Lists share any start, and an index may drop, move and repeat rows."""
    folder = tmp_path_factory.getbasetemp()
    lists = [(Files((), ()), [])]
    for _ in range(data.draw(st.integers(1, 12))):
        (paths, added, indexes), rows = data.draw(st.sampled_from(lists[::-1]))
        if rows and data.draw(st.booleans()):
            kept = data.draw(st.lists(st.integers(0, len(rows) - 1), max_size=6))
            path, indexes = str(folder / f"{next(SERIAL)}.parquet"), (*indexes, len(paths))
            patches.write_index(patches.to_ranges(pl.Series(kept, dtype=pl.Int64)), len(rows), path)
            new = [rows[n] for n in kept]
        else:
            new = rows + PARTS[path := data.draw(st.sampled_from(list(PARTS)))]
        lists.append((Files((*paths, path), (*added, len(new) - len(rows)), indexes), new))
    versions = data.draw(st.lists(st.sampled_from(lists[::-1]), min_size=2, max_size=6))

    expected = Counter()
    for version, ((_, old), (_, new)) in enumerate(pairwise(versions), 1):
        expected.update((version, row) for row in new)
        expected.subtract((version, row) for row in old)
    found = differences([files for files, _ in versions], OFFSETS).iter_rows()
    assert {
        (version, row): copies
        for version, start, size, copies in found
        for row in range(start, start + size)
    } == {row: copies for row, copies in expected.items() if copies}
