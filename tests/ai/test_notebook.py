"""`%%td_ask`, in a real kernel."""

import threading
from html.parser import HTMLParser
from pathlib import Path

import pytest
from ai.scripted import call
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager

NASTY = (
    '<img src="http://127.0.0.1:9/a"> ![b](http://127.0.0.1:9/b) [c](http://127.0.0.1:9/c) '
    "<http://127.0.0.1:9/d> <script>1</script> &#27; \x1b[2J"
)


class Cells:
    def __init__(self, manager, client):
        self._manager, self._client = manager, client

    def run(self, code, answers=None, interrupt_at=None):
        """With no `answers`, the front end is one that cannot be asked, as in a batch job."""
        self.outputs = {}

        def hear(message):
            nonlocal interrupt_at
            if shown := message["content"].get("transient", {}).get("display_id"):
                self.outputs[shown] = message["content"]["data"]
                if interrupt_at and interrupt_at in self.shown():
                    interrupt_at = self._manager.interrupt_kernel()

        self.reply = self._client.execute_interactive(
            code,
            allow_stdin=answers is not None,
            stop_on_error=False,
            output_hook=hear,
            stdin_hook=lambda _: self._client.input(answers.pop(0)),
            timeout=60,
        )["content"]
        return self.reply.get("evalue", self.reply["status"])

    def shown(self, kind="text/plain"):
        return "\n".join(bundle[kind] for bundle in self.outputs.values())


@pytest.fixture
def cells(shop, model, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    manager = KernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    manager.start_kernel()
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(60)
        cells = Cells(manager, client)
        cells.run("%load_ext tabsdata_lab")
        yield cells
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


def tags_in(html):
    found, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.update([tag, *dict(attributes)])
    parser.feed(html)
    return found


def test_a_conversation_across_cells(cells, shop, model):
    run = call("trigger", names=["load"])
    model.will(run, "Nobody is there.", [run, run], "Once.")
    assert cells.run('%%td_ask model="named"\nrun it?') == "ok"
    assert "nobody to ask" in cells.shown() and shop.plans().height == 2
    assert cells.run("%%td_ask\nnow?", answers=["", "y"]) == "ok"
    assert cells.shown().count('│ names = ["load"]') == 2 and shop.plans().height == 3
    assert model.requests[-1]["model"] == "named"

    code = "open('ran', 'w').close()"
    query = call("sql", query='SELECT $1 AS "<img src=x>"', params=[NASTY])
    asked = call("register_python", code=NASTY, collection=NASTY)
    model.will([query, asked, call(NASTY), call("new_cell", code=code)], f"**So** {NASTY}")
    assert cells.run('%td_ask "show it?"', answers=["n"]) == "ok"
    ours = {"style", "div", "span", "b", "details", "summary", "pre", "p", "strong", "class"}
    assert tags_in(cells.shown("text/html")) == ours | {"table", "thead", "tbody", "tr", "th", "td"}
    assert "\x1b" not in cells.shown() + cells.shown("text/html")
    assert cells.reply["payload"] == [{"source": "set_next_input", "text": code, "replace": False}]
    assert not Path("ran").exists()

    model.will(["Slowly ", never := threading.Event()], "Still here.")
    cells.run("%%td_ask\ntell me", interrupt_at="Slowly")
    never.set()
    assert cells.reply["ename"] == "KeyboardInterrupt" and "Interrupted." in cells.shown()
    assert cells.run("lab = %td_open\nassert td.ask(lab, 'there?').text == 'Still here.'") == "ok"
    assert model.told("user") == ["run it?", "now?", "show it?", "there?"]

    assert "Put the question below" in cells.run("%%td_ask why is that\nso")
    assert "Did you mean 'model'" in cells.run("%%td_ask modle='x'\nso")
