"""A layout as SVG: an image for saved outputs, and the labels of the live graphs."""

from __future__ import annotations

from base64 import b64encode
from functools import cache
from html import escape
from importlib.resources import files
from itertools import pairwise
from math import atan2, degrees

from tabsdata_lab.notebook.widgets.layout import TEXT_INSET, Box, Edge, Layout, Node

# Outlines on a 16 by 16 grid.
ICONS = {
    "table": "M2.5 3.5h11v9h-11zM2.5 6.5h11M6.5 6.5v6",
    "publisher": "M8 2v7.5M5 6.5l3 3 3-3M2.5 10v3h11v-3",
    "transformer": "M11.5 3C8.8 2.2 8.5 4 8 8s-.8 5.8-3.5 5M5.5 6.5h5.5",
    "subscriber": "M8 10V2.5M5 5.5l3-3 3 3M2.5 10v3h11v-3",
}


def svg(layout: Layout) -> str:
    size = f'width="{layout.width:g}" height="{layout.height:g}"'
    return "".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" class="td-picture" {size} '
            f'viewBox="0 0 {layout.width:g} {layout.height:g}"><style>{_styles()}</style>',
            *map(_box, layout.boxes),
            *map(_edge, layout.edges),
            *map(_node, sorted(layout.nodes, key=lambda node: (node.x, node.y))),
            "</svg>",
        ]
    )


def image(drawn: str, description: str) -> str:
    """As an image, it outlives the cleaning of HTML that strips inline SVG."""
    data = b64encode(drawn.encode()).decode()
    return f'<img src="data:image/svg+xml;base64,{data}" alt="{escape(description)}">'


@cache
def _styles() -> str:
    return " ".join((files(__package__) / "picture.css").read_text("utf-8").split())


def _box(box: Box) -> str:
    return (
        f'<g class="td-box" transform="translate({box.x:g} {box.y:g})">'
        f'<rect width="{box.width:g}" height="{box.height:g}" rx="8"/>'
        f'<text x="14" y="19">{escape(box.name)}</text></g>'
    )


def _edge(edge: Edge) -> str:
    start, *controls, end = edge.points
    joints = [((a[0] + b[0]) / 2, (a[1] + b[1]) / 2) for a, b in pairwise(controls)] + [end]
    curve = "".join(
        f"Q{control[0]:g} {control[1]:g} {joint[0]:g} {joint[1]:g}"
        for control, joint in zip(controls, joints, strict=True)
    )
    angle = degrees(atan2(end[1] - controls[-1][1], end[0] - controls[-1][0]))
    return (
        f'<g class="td-edge" data-kind="{edge.kind}"><path d="M{start[0]:g} {start[1]:g}{curve}"/>'
        f'<polygon points="0,0 -6,-3.2 -6,3.2" '
        f'transform="translate({end[0]:g} {end[1]:g}) rotate({angle:.0f})"/></g>'
    )


def _node(node: Node) -> str:
    radius = 4 if node.kind == "table" else node.height / 2
    corner = f"{node.x - node.width / 2:g} {node.y - node.height / 2:g}"
    return (
        f'<g class="td-node" data-id="{escape(node.id)}" data-kind="{node.kind}" '
        f'data-status="{node.status}" transform="translate({corner})">'
        f"<title>{escape(node.name)}</title>"
        f'<rect width="{node.width:g}" height="{node.height:g}" rx="{radius:g}"/>'
        f'<path transform="translate(11 13)" d="{ICONS[node.kind]}"/>'
        f'<text x="{TEXT_INSET}" y="18">{escape(node.label)}</text>'
        f'<text x="{TEXT_INSET}" y="32" class="td-detail">{escape(node.detail)}</text></g>'
    )
