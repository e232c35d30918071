import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tabsdata_lab as td

PROGRAM = """
    import tabsdata_lab as td
    import tabsdata_lab.tableframe as tdf
    from .fees import fee

    @td.publisher(source=td.LocalFileSource("orders.csv"), tables="batch")
    def load(tf: tdf.TableFrame):
        return tf.with_columns(td.col("amount").cast(td.Int32))

    @td.transformer(input_tables=["batch", "orders"], output_tables=["orders"])
    def keep(batch: tdf.TableFrame, earlier: tdf.TableFrame):
        batch = batch.with_columns(fee(td.col("amount")).alias("fee"))
        return td.concat([earlier, batch]) if earlier else batch
"""


def test_a_tabsdata_program_runs_after_its_files_are_gone(lab, write):
    write("shop/pipeline.py", PROGRAM)
    write("shop/fees.py", "RATE = 2\ndef fee(amount): return amount * RATE")
    lab.register("shop/pipeline.py::load")
    lab.register("shop/pipeline.py::keep")
    shutil.rmtree("shop")
    for amount in (10, 20):
        write("orders.csv", f"amount\n{amount}\n")
        lab.trigger("load")
    assert lab.read("orders").to_dict() == {"amount": [10, 20], "fee": [20, 40]}


def test_code_with_no_source_runs_from_another_process_and_keeps_its_token_private(lab, write):
    script = (
        "import tabsdata_lab as td\n"
        "TOKEN = 'swordfish'\n"
        "@td.publisher('a.csv', 'a')\n"
        "def load(a): return a.with_columns(size=len(TOKEN))\n"
        "with td.Lab() as lab: lab.register(load)"
    )
    write("a.csv", "n\n1\n")
    subprocess.run([sys.executable, "-c", script], check=True)
    lab.trigger("load")
    assert lab.read("a").to_dict() == {"n": [1], "size": [9]}
    files = [path for path in Path(".tdlab").rglob("*") if path.is_file()]
    assert files and not any(b"swordfish" in path.read_bytes() for path in files)


def test_a_failure_shows_the_cells_line(lab, notebook, write):
    write("a.csv", "n\n1\n")
    notebook.run("def fee(n):\n    return 1 / n", "@td.publisher('a.csv')\ndef f(a): return fee(0)")
    lab.register(notebook["f"])
    with pytest.raises(td.PlanFailed) as failure:
        lab.trigger("f")
    assert '"<cell of fee>", line 2, in fee\n    return 1 / n' in str(failure.value)
    assert "tabsdata_lab/" not in str(failure.value)
