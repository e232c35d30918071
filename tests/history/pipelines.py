"""Random wiring, and what its functions do to rows.

A row is `(key, value, marks)`. Its value names the batch that it came from. Each function adds its
name and code version to the marks, and the value of any lookup.
"""

from dataclasses import dataclass, field, replace

MODES = ("replace", "append", "merge", "partition")


@dataclass(frozen=True)
class Node:
    table: str  # or the name of its destination
    kind: str  # file, daily or cursor for a publisher; else step, fresh, keep or send
    inputs: tuple = ()
    mode: str = "replace"
    trigger_by: tuple = ()
    collection: str = "main"
    version: int = 1
    renames: int = 0
    feed: frozenset = field(default=frozenset(), compare=False)  # publishers, as the rules say

    @property
    def name(self):
        return f"make_{self.table}_{self.renames}"

    @property
    def tables(self):
        return list(dict.fromkeys(each.partition("@")[0] for each in self.inputs))

    @property
    def new(self):
        return [each.partition("@")[0] for each in self.inputs if each.endswith("@NEW")]

    @property
    def accumulates(self):
        return self.mode != "replace" or self.kind == "keep"


def compute(kind, mode, mark, given):
    """`given` has the rows of each input. The table of lookups is known by its key, -1."""
    lookups = "".join(f" {value}" for rows in given for key, value, _ in rows if key == -1)
    if kind == "fresh":  # what the batch before did not have
        given = [[row for row in given[1] if row[0] not in {key for key, _, _ in given[0]}]]
    earlier = given.pop() if kind == "keep" else []
    rows = [
        (key, value, f"{marks} {mark}{lookups}") for rows in given for key, value, marks in rows
    ]
    rows = sorted(row for row in rows if row[0] != -1 or not any(map(_has_data, given)))
    if mode == "merge":
        rows = list({key: (key, value, marks) for key, value, marks in rows}.values())
    return [*earlier, *rows]


def _has_data(rows):
    return not rows or any(key != -1 for key, _, _ in rows)


def applied(mode, table, rows):
    """A table after one contribution."""
    replaced = {key for key, _, _ in rows} if mode in ("merge", "partition") else ()
    return rows if mode == "replace" else [row for row in table if row[0] not in replaced] + rows


def random_wiring(random):
    """Some of it is unclear, and is to be refused."""
    nodes = {"rates": Node("rates", "file", feed=frozenset(["rates"]))}
    for table in "ab"[: random.choice([1, 1, 2])]:
        kind, mode = random.choice(["file", "daily", "cursor"]), random.choice(["replace", *MODES])
        mode = "replace" if (kind, mode) == ("file", "append") else mode
        nodes[table] = Node(table, kind, (), mode, (), random.choice(["main", "x"]))
        nodes[table] = replace(nodes[table], feed=frozenset([table]))
    for number in range(random.randint(2, 6)):
        readable = [t for t, node in nodes.items() if node.kind != "send" and t != "rates"]
        tables = random.sample(readable, min(len(readable), random.choice([1, 1, 1, 2])))
        is_new = random.random() < 0.45
        inputs = [table + "@NEW" * is_new for table in tables]
        kind = random.choice(["step"] * 5 + ["keep", "send", "send", "fresh"])
        mode = random.choice(["replace", *MODES[: 3 if kind == "send" else 4]])
        if kind == "fresh":
            table = random.choice([t for t in readable if not nodes[t].inputs])
            tables, inputs, is_new = [table], [f"{table}@HEAD^", table], False
        elif random.random() < 0.3:
            inputs.append("rates")
        behind = [
            nodes[each.partition("@")[0]].feed for each in inputs if not is_new or "@" in each
        ]
        feed, trigger_by = frozenset().union(*behind), ()
        mode = "replace" if kind == "keep" else mode
        if (mode != "replace" or kind == "keep") and random.random() < 0.6:
            feed = feed - {"rates"}
            trigger_by = tuple(sorted(feed))
        table, collection = f"t{number}", random.choice(["main", "main", "x", "y"])
        node = Node(table, kind, tuple(inputs), mode, trigger_by, collection, feed=feed)
        if kind == "keep" and random.random() < 0.4:  # it reads its own output through another
            back = Node(f"u{number}", "step", (table,), collection=random.choice(["main", "y"]))
            triggers = trigger_by or tuple(each.partition("@")[0] for each in inputs)
            nodes[table] = replace(node, inputs=(*inputs, back.table), trigger_by=triggers)
            nodes[back.table] = replace(back, feed=feed)
        else:
            nodes[table] = replace(node, inputs=(*inputs, table)) if kind == "keep" else node
    return nodes
