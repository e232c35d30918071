"""Small labs for the sidebar to show."""

from contextlib import chdir

import polars as pl

import tabsdata_lab as td

MARKUP = '<img src=x onerror="console.error(1)"> a "b"'

ORDERS = {
    "id": [1, 2, 3],
    "city": ["Oslo", "Lima", "Oslo"],
    "amount": [120.0, 80.0, 300.0],
    MARKUP: [True, False, True],
}

SLOW_CELL = """\
import time
from pathlib import Path

import polars as pl

import tabsdata_lab as td

class Chunks(td.SourcePlugin):
    def chunk(self, working_dir):
        for number in range(1, 11):
            pl.DataFrame({"n": [number]}).write_parquet(f"{working_dir}/{number}.parquet")
            self.progress(number, 10)
            yield f"{number}.parquet"
            while not Path(f"go{number}").exists():
                time.sleep(0.02)

@td.publisher(Chunks(), "readings")
def load_readings(raw):
    return raw

lab = td.Lab()
lab.register(load_readings)
lab.trigger("load_readings")
"""


def make_shop(folder):
    """Two versions of `orders`, a tag, a second collection, a failed plan and a stale function."""

    @td.publisher("orders.parquet", "orders")
    def load_orders(raw):
        return raw

    @td.transformer("main/orders", "select")
    def big_orders(orders):
        return orders.filter(pl.col("amount") > 100)

    @td.transformer("orders", "refunds")
    def find_refunds(orders):
        raise ValueError("<b>no refunds</b> today")

    @td.subscriber("orders", "out/orders.csv")
    def export_orders(orders):
        return orders

    with chdir(folder), td.Lab(".tdlab") as lab:
        lab.register(load_orders)
        lab.register(big_orders, collection="sales")
        pl.DataFrame(ORDERS).head(2).drop(MARKUP).write_parquet("orders.parquet")
        lab.trigger("load_orders")
        lab.tag("month_end")
        pl.DataFrame(ORDERS).write_parquet("orders.parquet")
        lab.trigger("load_orders")
        lab.register(find_refunds)
        list(lab.trigger("find_refunds", wait=False).watch())
        lab.register(export_orders)
