"""Every version reads back exactly, whatever was published, merged, packed, restored, erased or vacuumed,
and its `@CHANGES` rebuild the table.

Set TDLAB_HISTORIES for more seeds. To test another operation, add a method to `History` and its
weight to `STEPS`; `check` runs after every step.
"""

import os
import random

import polars as pl
import pytest
from history.snapshots import assert_same, lists, publish, register, table_of
from support import passing, statuses

from tabsdata_lab.history.packer import Packer
from tabsdata_lab.storage import leases

SEEDS = int(os.environ.get("TDLAB_HISTORIES", "1"))
STEPS = {"load": 10, "pack": 4, "restore": 2, "erase": 2, "vacuum": 1, "hold": 1, "let_go": 1}
STEPS["follow"] = 3
ROWS = 500  # enough for a merge to write a patch


class History:
    """A table `t` with the key `id`, and in `versions` the rows of each one that is kept, by number."""

    def __init__(self, lab, mode, dice):
        self.lab, self.mode, self.dice = lab, mode, dice
        self.versions, self.held, self.salt, self.packs = {}, {}, 0, 0
        register(lab, mode=mode, key="day" if mode == "partition" else "id")
        first = self.rows(range(ROWS))
        publish(lab, first)
        self.versions[1], self.mirror = first, first.clear()
        if mode != "partition":
            lab.register(passing("sub", "t@CHANGES", "changes.parquet", "follow", trigger_by=None))

    @property
    def head(self):
        return self.versions[max(self.versions)]

    def rows(self, ids):
        self.salt += 1
        amounts = self.dice.choices([0.0, -0.0, float("nan"), None, 1.5], k=len(ids))
        return table_of(ids, self.salt).with_columns(
            day=pl.col("id") // 3, amount=pl.Series(amounts, dtype=pl.Float64)
        )

    def load(self):
        dice, head = self.dice, self.head
        ids, new = head["id"].to_list(), 1_000 * (self.salt + 1)
        some = dice.sample(ids, dice.choice([1, 2, 5, 30]))
        gone, changed = some[: dice.choice([0, 0, 1, 3])], some[3:]
        batch = self.rows([*changed, *range(new, new + dice.choice([1, 1, 4]))])
        if self.mode == "partition":
            made = pl.concat([head.join(batch, on="day", how="anti", maintain_order="left"), batch])
        elif self.mode == "append":
            batch = batch.filter(pl.col("id") >= new)
            made = pl.concat([head, batch])
        else:
            given = {row: n for n, row in enumerate([*ids, *batch["id"]]) if row not in gone}
            made = pl.concat([head, batch])[list(given.values())]
        if self.mode == "merge":
            deleted = head.filter(pl.col("id").is_in(gone)).with_columns(_change=pl.lit("delete"))
            batch = pl.concat([batch.with_columns(_change=pl.lit("insert")), deleted])
        elif self.mode == "replace":
            is_shuffled = dice.random() < 0.2
            batch = made = made.sample(fraction=1, shuffle=is_shuffled, seed=self.salt)
        publish(self.lab, batch)
        self.versions[max(self.versions) + 1] = made

    def pack(self):
        self.packs += self.lab.vacuum().packed

    def restore(self):
        number = self.dice.choice(list(self.versions))
        self.lab.restore(f"t@{number}")
        if self.lab.versions("t").height > max(self.versions):  # or else it was HEAD already
            self.versions[max(self.versions) + 1] = self.versions[number]

    def vacuum(self):
        if self.dice.random() < 0.5:
            self.lab.tag("kept", replace=True)
        done = self.lab.vacuum(keep_last=self.dice.choice([1, 3, 6]))
        self.packs += done.packed
        for number in done.versions.get("t", ()):
            del self.versions[number]
            self.held.pop(number, None)

    def erase(self):
        """Some rows of any version, and the other states of their keys."""
        version = self.dice.choice(list(self.versions.values())).sort("salt")
        chosen = pl.concat(
            [version.sample(3, seed=self.salt), version.tail(self.dice.choice([1, 4]))]
        )
        rows = chosen.select("id", "salt").rows()
        self.lab.erase({"t": " OR ".join(f"(id, salt) = {row}" for row in rows)})
        on = ["id", "salt"] if self.mode == "partition" else "id"
        for number, frame in self.versions.items():
            self.versions[number] = frame.join(chosen, on, how="anti", maintain_order="left")
        self.mirror = self.mirror.join(chosen, on, how="anti")
        self.let_go()
        self.check(self.versions)
        for file in (self.lab.path / "parts").iterdir():
            stored = pl.read_parquet(file)
            assert "id" not in stored or stored.join(chosen, on).is_empty()
        if self.mode == "append":
            assert self.lab.batches("t")["rows"].sum() == self.head.height

    def follow(self):
        if self.mode == "partition":
            return
        if statuses(self.lab.trigger("follow"))["follow"] != "skipped":
            changes = pl.read_parquet("changes.parquet")
            is_old = pl.col("_change").is_in(["delete", "update_old"])
            old, new = (
                changes.filter(is_old).drop("_change"),
                changes.remove(is_old).drop("_change"),
            )
            assert_same(self.mirror.join(old, "id", how="semi").sort("id").lazy(), old.sort("id"))
            self.mirror = pl.concat([self.mirror.join(old, "id", how="anti"), new])
        assert_same(self.mirror.sort("id").lazy(), self.head.sort("id"))

    def hold(self):
        number = self.dice.choice(list(self.versions))
        self.held[number] = self.lab.read(f"t@{number}")

    def let_go(self):
        self.held.clear()

    def check(self, numbers):
        for number, frame in self.held.items():
            assert_same(frame, self.versions[number])
        for number in numbers:
            assert_same(self.lab.read(f"t@{number}"), self.versions[number])

    def run(self, steps):
        for step in self.dice.choices(list(STEPS), list(STEPS.values()), k=steps):
            before = lists(self.lab)
            getattr(self, step)()
            after = lists(self.lab)
            self.check(n for n in self.versions if after[n - 1 : n] != before[n - 1 : n])
        self.let_go()
        self.pack()
        self.follow()
        self.check(self.versions)
        self.lab.verify()


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("mode", ["replace", "merge", "partition", "append"])
def test_every_version_reads_back_exactly(lab, monkeypatch, mode, seed):
    monkeypatch.setattr(Packer, "wake", lambda _: None)  # so that a seed gives one history
    monkeypatch.setattr(leases, "LARGE", 100_000)
    history = History(lab, mode, random.Random(f"{mode} {seed}"))
    history.run(8 if mode == "append" else 20)
    assert history.packs or seed or mode == "append"
