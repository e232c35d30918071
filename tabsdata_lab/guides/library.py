"""The guides that ship in the package, in the Agent Skills format."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tabsdata_lab.exceptions import NotFound
from tabsdata_lab.guides.entries import Entry

FOLDER = Path(__file__).with_name("skills")

_CODE = re.compile(r"^```.*?^```", re.S | re.M)


@dataclass(frozen=True)
class Guide:
    """`text` is the whole guide, as Markdown."""

    name: str
    description: str
    text: str


@cache
def list_guides() -> tuple[Guide, ...]:
    """Every guide, in order of name."""
    return tuple(map(_load, sorted(FOLDER.glob("*/SKILL.md"))))


def read_guide(name: str) -> Guide:
    """The guide of that name."""
    known = {guide.name: guide for guide in list_guides()}
    if not isinstance(name, str) or name not in known:
        raise NotFound.among("guide", str(name)[:100], known, f"Choose from: {', '.join(known)}.")
    return known[name]


@cache
def guide_entries() -> tuple[Entry, ...]:
    return tuple(map(_entry, list_guides()))


def _load(path: Path) -> Guide:
    _, header, text = path.read_text(encoding="utf-8").split("---\n", 2)
    fields = dict(line.split(": ", 1) for line in header.splitlines())
    return Guide(fields["name"], fields["description"], text.lstrip())


def _entry(guide: Guide) -> Entry:
    # The examples and the lists of tools all look alike, so only the prose tells the guides apart.
    prose = _CODE.sub("", guide.text).partition("\n## Tools\n")[0]
    sections = (" ".join(section.split()) for section in re.split(r"^#+ ", prose, flags=re.M)[1:])
    lines = [guide.description, *sections]
    # A question is most like the opening, which says when the guide is wanted, so that counts for half.
    passage = "\n\n".join("\n".join(block) for block in (lines[:2], lines))
    return Entry(guide.name, guide.description, f"{guide.description}\n{prose}", passage)
