"""Random histories of a pipeline, checked after each step against a model made of lists.

load -> t -> keep -> log        one transaction; `keep` appends, and can be made to fail
log@NEW -> b/mirror             another collection, which can be made to fail
t -> send                       a destination that appends, which can be made to fail
"""

import copy
import os
import random
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from support import Outbox, appended, delivered, gated, ids, passing, put, staged_files

import tabsdata_lab as td
from tabsdata_lab.exceptions import Conflict, NotFound

SEEDS = int(os.environ.get("TDLAB_MODEL_SEEDS", "6"))
STEPS = 60
SWITCHES = ("keep", "mirror", "down")


@dataclass
class Tables:
    t: list = field(default_factory=list)
    log: list = field(default_factory=list)
    mirror: list = field(default_factory=list)


class Model:
    def __init__(self, lab, seed):
        self.lab, self.random = lab, random.Random(seed)
        self.now, self.outbox = Tables(), []
        self.unsent, self.mirror_is_owed = [], False
        self.held = {}  # for each failed plan, the batch that only it has
        self.tags, self.batches = {}, 0
        self.preview = None
        self.changes = 0

    def on(self, switch):
        return Path(switch).exists()

    def attempt(self, start):
        try:
            return start()
        except td.PlanFailed as error:
            return error.plan

    def new_file(self):
        self.batches += 1
        put(self.batches)
        return self.batches

    def land(self, batch, late=False):
        """The first transaction commits, and the others follow as far as they can."""
        self.now.log.append(batch)
        if not late:
            self.now.t = [batch]
        self.unsent.append(batch)
        self.mirror_is_owed = True
        self.catch_up()

    def catch_up(self):
        self.changes += 1
        if not self.on("mirror"):
            self.now.mirror, self.mirror_is_owed = list(self.now.log), False
        if not self.on("down"):
            self.outbox += [[batch] for batch in self.unsent]
            self.unsent = []

    def expected_status(self):
        return "failed" if self.unsent or self.mirror_is_owed else "committed"

    def toggle(self):
        switch = Path(self.random.choice(SWITCHES))
        switch.unlink() if switch.exists() else switch.touch()

    def mend(self):
        for switch in SWITCHES:
            Path(switch).unlink(missing_ok=True)

    def publish(self):
        batch = self.new_file()
        plan = self.attempt(lambda: self.lab.trigger("load"))
        if self.on("keep"):
            self.held[plan.id] = batch
            # What was owed before still goes out.
            self.catch_up() if self.unsent or self.mirror_is_owed else None
            assert plan.status == "failed"
        else:
            self.land(batch)
            assert plan.status == self.expected_status()

    def publish_again(self):
        if self.now.t and not any(map(self.on, SWITCHES)):
            put(*self.now.t)
            self.lab.trigger("load")
            self.catch_up()

    def recover_a_held_batch(self):
        if self.held and not self.on("keep"):
            plan = self.random.choice(sorted(self.held))
            batch = self.held.pop(plan)
            recovered = self.attempt(lambda: self.lab.recover(plan))
            self.land(batch, late=bool(self.now.t) and self.now.t[0] > batch)
            assert recovered.status == self.expected_status()

    def cancel_a_held_batch(self):
        if self.held:
            plan = self.random.choice(sorted(self.held))
            del self.held[plan]
            assert self.lab.cancel(plan).status == "canceled"

    def refresh(self):
        if self.now.t and not any(map(self.on, SWITCHES)):
            self.lab.refresh()
            self.catch_up()
            assert self.lab.refresh().runs.is_empty()

    def start_a_preview(self):
        if not self.on("keep") and not self.on("mirror"):
            batch = self.new_file()
            plan = self.lab.preview("load")
            assert plan.diffs["log"].added["id"].to_list() == [batch]
            self.preview = plan, batch, self.lab.tables()["version"].to_list(), self.changes

    def commit_the_preview(self):
        if self.preview is None or self.on("mirror"):
            return
        (plan, batch, heads, changes), self.preview = self.preview, None
        if self.lab.tables()["version"].to_list() != heads:
            with pytest.raises(Conflict):
                plan.commit()
        elif changes == self.changes:
            self.attempt(plan.commit)
            self.land(batch)

    def tag(self):
        if not self.unsent and not self.mirror_is_owed:
            name = f"tag{len(self.tags)}"
            self.lab.tag(name)
            self.tags[name] = copy.deepcopy(self.now)

    def restore(self):
        if self.tags:
            name = self.random.choice(sorted(self.tags))
            self.lab.restore(name)
            self.now = copy.deepcopy(self.tags[name])
            self.unsent, self.mirror_is_owed = [], False
            self.changes += 1

    def vacuum(self):
        self.lab.vacuum(keep_last=self.random.choice([None, 1, 2]))

    def read(self, reference):
        with suppress(NotFound):
            return ids(self.lab, reference)
        return []

    def check(self):
        for suffix, tables in [("", self.now), *((f"@{tag}", at) for tag, at in self.tags.items())]:
            found = [self.read(table + suffix) for table in ("t", "log", "mirror")]
            assert found == [tables.t, tables.log, tables.mirror], suffix
        assert delivered() == self.outbox


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_history_agrees_with_the_model(lab, seed):
    lab.register(passing("pub", "in.csv", "t", "load"))
    lab.register(gated("t", appended("log"), "keep"))
    lab.register(gated("main/log@NEW", appended("mirror"), "mirror"), collection="b")
    lab.register(passing("sub", "t", Outbox("append"), "send"))
    model = Model(lab, seed)
    weights = {
        model.publish: 6,
        model.toggle: 4,
        model.mend: 2,
        model.publish_again: 2,
        model.recover_a_held_batch: 3,
        model.cancel_a_held_batch: 0.5,
        model.refresh: 1,
        model.start_a_preview: 2,
        model.commit_the_preview: 3,
        model.tag: 1,
        model.restore: 1,
        model.vacuum: 2,
    }
    for step in model.random.choices(list(weights), list(weights.values()), k=STEPS):
        print(step.__name__, [switch for switch in SWITCHES if model.on(switch)], model.held)
        step()
        model.check()

    model.mend()
    while model.held:
        model.recover_a_held_batch()
    model.publish()
    lab.vacuum(keep_last=1)
    model.check()
    assert (staged_files(lab), lab.verify().versions > 0) == ([], True)
