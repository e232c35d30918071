"""Tabby in JupyterLab, with a scripted model."""

from ai.scripted import Scripted, call
from playwright.sync_api import expect


def test_from_a_question_to_an_approval_and_a_new_cell(ui, folder):
    code = "%%td_sql\nFROM answer"
    with Scripted() as model:
        away = f"![a]({model.url}) <img src={model.url}> $\\href{{{model.url}}}{{b}}$"
        model.will(
            call("register_sql", query="SELECT 42 AS n -- \u202e", table="answer"),
            call("preview", names=["answer"]),
            call("commit", plan=1),
            call("new_cell", code=code),
            f"It is **not** committed. {away}",
        )
        ui.create_notebook(f"{folder}/a.ipynb", "%load_ext tabsdata_lab")
        ui.run_all()
        ui.add_and_run(f'%%td_ask model="scripted", base_url="{model.url}"\nBuild it.', wait=False)
        output = ui.output(len(ui.sources()) - 1)
        for tool, shown, reply in [
            ("register_sql", "SELECT 42 AS n -- <U+202E>", "y"),
            ("preview", '["answer"]', "y"),
            ("commit", "1 row added", "n"),
        ]:
            field = output.locator("pre", has_text=f"Allow {tool}").locator("input")
            expect(field).to_be_visible()
            expect(output.locator(".td-action").last).to_contain_text(shown)
            field.fill(reply)
            field.press("Enter")
        expect(output.locator(".td-words strong")).to_have_text("not")
        ui.wait_for_kernel()
    expect(output.locator(".td-refused")).to_contain_text("did not approve")
    expect(output.locator(".td-tabby").locator("a, img, mjx-container")).to_have_count(0)
    assert ui.sources()[-1] == code
    expect(ui.output(-1)).to_have_text("")
