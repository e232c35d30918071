"""`tdlab ask`, in a real terminal and in a script."""

import json
import sys
import threading
from pathlib import Path

import pexpect
from ai.scripted import call

from tabsdata_lab.cli import main


def test_a_conversation_with_approvals_and_interrupts(shop, model):
    run, typed_early, never = call("trigger", names=["load"]), threading.Event(), threading.Event()
    model.will(["Wait. ", typed_early, run], "Not run.", run, "Ran.", run, ["Slowly ", never])
    words = ["-m", "tabsdata_lab.cli", "ask"]
    with pexpect.spawn(sys.executable, words, encoding="utf-8", timeout=60) as terminal:

        def at(prompt, line):
            terminal.expect_exact(prompt)
            terminal.sendline(line)

        at("> ", "run it")
        at("Wait.", "y")
        terminal.expect_exact("y\r\n")
        typed_early.set()
        terminal.expect_exact('│ names = ["load"]')
        at("[y/N] ", "")
        at("> ", "please")
        assert shop.plans().height == 2
        at("[y/N] ", "y")
        terminal.expect_exact("✓ Plan 3 committed")
        for question, moment in (("again", "[y/N] "), ("tell me", "Slowly")):
            at("> ", question)
            terminal.expect_exact(moment)
            terminal.sendintr()
            terminal.expect_exact("Interrupted.")
        never.set()
        terminal.expect_exact("> ")
        terminal.sendeof()
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 0 and shop.plans().height == 3
    assert model.told("user") == ["run it", "please", "again", "tell me"]


def test_in_a_script_writes_are_refused_and_a_file_keeps_the_conversation(shop, model, capsys):
    model.will(call("trigger", names=["load"]), "I may not.", "As I said.")
    capsys.readouterr()
    assert main(["ask", "run it", "--conversation", "talk.json"]) == 0
    out, err = capsys.readouterr()
    assert out == "I may not.\n" and "nobody to ask" in err
    assert main(["ask", "why?", "--conversation", "talk.json", "--format", "json"]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == "As I said."
    assert model.told("user") == ["run it", "why?"]
    assert Path("talk.json").stat().st_mode & 0o077 == 0 and shop.plans().height == 2

    kept = Path("orders.csv").read_text()
    assert main(["ask", "why?", "--conversation", "orders.csv"]) == 1
    assert Path("orders.csv").read_text() == kept
    assert main(["ask"]) == 2


def test_the_guides_from_the_command_line(capsys):
    assert main(["guides"]) == main(["guides", "check-data"]) == 0
    out = capsys.readouterr().out
    assert "write-a-plugin" in out and "# Check data" in out
    assert main(["guides", "prepare"]) == 1
    assert "$TDLAB_SEARCH_MODEL" in capsys.readouterr().err
