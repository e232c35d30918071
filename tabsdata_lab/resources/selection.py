"""Which version numbers a reference means."""

from __future__ import annotations

from collections.abc import Callable

from tabsdata_lab.resources.references import Head, Initial, Number, Point, Reference, Tag, Time


def select_numbers(
    reference: Reference,
    head: int,
    number_at: Callable[[Tag | Time], int],
    anchor: int | None = None,
) -> list[int | None]:
    """One entry for each version meant, with None for one that does not exist.

    `head` is the newest number, or 0. `HEAD^` and its like count back from `anchor`, which a redo
    sets to the head that its first run saw.
    """
    anchor = head if anchor is None else min(anchor, head)

    def locate(point: Point) -> int:
        match point:
            case Head(back):
                return anchor - back if back else head
            case Initial(forward):
                return forward + 1
            case Number(number):
                return number
        return min(number_at(point), head)

    if reference.form != "range":
        numbers = map(locate, reference.points)
        return [number if 1 <= number <= head else None for number in numbers]

    first, last = reference.points
    start, end = max(locate(first), 1), min(locate(last), head)
    if last == Head() and start <= head:
        found: list[int | None] = [*range(start, anchor), head]
    else:
        found = [*range(start, end + 1)]
    match first, last:
        case (Head(most), Head(least)) | (Initial(least), Initial(most)):
            # Such a range has a fixed length, so that a function can unpack it.
            missing: list[int | None] = [None] * (most - least + 1 - len(found))
            return missing + found
    return found
