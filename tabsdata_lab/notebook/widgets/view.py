"""What every view has: a text form, a static form, and a state for the browser to draw.

An output holds only the text and the static HTML. Where the browser half is running, it finds
that HTML in the page and draws the live view over it. JupyterLab would show a saved widget output
as an error once its kernel has gone; this way, whatever is missing, the static form is what stays.
"""

from __future__ import annotations

import sys
import uuid
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from tabsdata_lab.notebook.widgets.hub import Hub

State = dict[str, Any]

_WIDGET = "application/vnd.jupyter.widget-view+json"


class View(ABC):
    """The browser may call the methods whose names start with `on_`, and no others."""

    kind: ClassVar[str]

    def __init__(self) -> None:
        self.id = uuid.uuid4().hex
        self.hub: Hub | None = None
        self.serial = 0  # of its last update, which may overtake its opening on the way
        self._children: dict[str, View] = {}

    @abstractmethod
    def text(self) -> str:
        """The same on every run: it holds no times, addresses or paths."""

    @abstractmethod
    def html(self) -> str: ...

    @abstractmethod
    def state(self) -> State:
        """Plain values. A table's values are text, since JavaScript would round them."""

    def close(self) -> None:
        """Stop answering the browser, and let go of what was held for it."""
        while self._children:
            self._children.popitem()[1].close()
        if hub := self.hub:
            self.hub = None
            hub.forget(self)

    def opening(self) -> State:
        return {"view": self.id, "kind": self.kind, "serial": self.serial, "state": self.state()}

    def connect(self, hub: Hub) -> State:
        """Start answering the browser, and return what it needs to draw this view."""
        self.hub = hub
        hub.remember(self)
        return self.opening()

    def _nest(self, place: str, child: View) -> State:
        """Open a view inside this one, and close the one that had its place."""
        assert self.hub is not None
        if former := self._children.pop(place, None):
            former.close()
        self._children[place] = child
        return child.connect(self.hub)

    def widget(self) -> Hub:
        """This view as an ordinary widget, for a layout such as `ipywidgets.VBox`."""
        from tabsdata_lab.notebook.widgets.hub import Hub

        if not (self.hub and self.hub.alone):
            self.close()
            Hub(alone=self.id).show(self)
        assert self.hub is not None
        return self.hub

    def _go_live(self) -> None:
        shell = current_shell()
        if not hasattr(shell, "kernel"):
            return
        from tabsdata_lab.notebook.widgets.hub import Hub

        # Colab and VS Code run a widget's code only for an output that names its model.
        if "google.colab" in sys.modules or "__vsc_ipynb_file__" in shell.user_ns:
            self.widget()
        else:
            (self.hub or Hub.shared()).show(self)

    def _output(self) -> dict[str, Any]:
        """All of the mime bundle but its text."""
        hub = self.hub
        # Classes, unlike data attributes, survive the cleaning of an untrusted notebook's HTML.
        live = f" td-hub-{hub.token} td-id-{self.id}" if hub and not hub.alone else ""
        html = f'<div class="td-view{live} tex2jax_ignore mathjax_ignore">{self.html()}</div>'
        model = {"version_major": 2, "version_minor": 1, "model_id": hub and hub.model_id}
        return {"text/html": html} | ({_WIDGET: model} if hub and hub.alone else {})

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        self._go_live()
        return {"text/plain": self.text(), **self._output()}

    def __repr__(self) -> str:
        return self.text()


def current_shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()
