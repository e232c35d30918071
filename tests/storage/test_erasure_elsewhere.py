"""Erasure with a bucket and a PostgreSQL catalog."""

from history.traces import has_trace, traces
from support import ids, write

import tabsdata_lab as td

SECRET = "zelda-quux"


def test_no_object_cached_file_or_catalog_page_has_the_rows(lab, other, places):
    @td.publisher("in.csv", "people")
    def load(rows):
        print(rows.collect())
        return rows

    def in_catalog():
        places.sql("CHECKPOINT")
        pages = "pg_read_binary_file(pg_relation_filepath('tabsdata_lab.runs'))"
        return bool(places.sql(f"SELECT position('{SECRET}' IN {pages})")[0][0])

    def in_bucket():
        return [key for key in places.bucket.keys() if has_trace(places.bucket.get(key), SECRET)]  # noqa: SIM118

    lab.register(load)
    for first in (1, 2, 3):
        write("in.csv", id=[first, 7], email=["someone", SECRET])
        lab.trigger("load")
    other.vacuum(keep_last=2)  # so that this machine's cache has a part that the bucket has not
    assert (len(traces(lab.path, SECRET)), len(in_bucket()), in_catalog()) == (3, 2, True)
    lab.erase({"people": "id = 7"})
    assert (traces(lab.path, SECRET), in_bucket(), in_catalog()) == ([], [], False)
    assert (ids(other, "people@2"), ids(other, "people")) == ([2], [3])
    other.verify()
