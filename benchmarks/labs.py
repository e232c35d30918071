"""Labs and kernels, as the parts set them up."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

from harness import timed
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager
from settings import sink
from workloads import step_for

import tabsdata_lab as td

LIVE_WIDGET = "td-hub-"  # the class by which the browser finds an output to draw over


def unchanged(frame):
    return frame


@contextmanager
def warm_lab(folder, source):
    """A new lab that has published `source` as `first`, so its worker is up, as in a notebook."""
    with td.Lab(folder / "lab") as lab:
        lab.register(td.publisher(source, "first", "start")(unchanged))
        lab.trigger("start")
        yield lab


def register_graph(lab, graph, seed):
    for name, inputs in graph.items():
        declare = td.transformer(inputs, name, name) if inputs else td.publisher(seed, name, name)
        lab.register(declare(step_for(name)))


class Batch(td.SourcePlugin):
    """A Parquet file, taken as it is. It is a new batch when its rows differ from the time before."""

    def __init__(self, file):
        self.file = str(file)

    def chunk(self, working_dir):
        return self.file


def assert_ran(plan):
    """A repeat is skipped, so work that was given the same rows twice would cost next to nothing."""
    assert set(plan.runs["status"]) == {"committed"}, plan.runs


def publishing(lab, **options):
    """Gives the lab a table `t`, and returns a function that publishes a frame, timed."""
    file = Path("batch.parquet").resolve()
    lab.register(td.publisher(Batch(file), td.Table("t", **options), "load")(unchanged))

    def publish(frame):
        sink(frame, file)
        seconds, plan = timed(lab.trigger, "load")
        assert_ran(plan)
        return seconds

    return publish


@contextmanager
def kernel(folder):
    """A real kernel, as a function that runs a cell: its seconds, and whether it showed a widget."""
    # With no folders to search, the kernel is this very Python.
    manager = KernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    manager.start_kernel(
        cwd=folder, stderr=subprocess.DEVNULL, extra_arguments=[f"--ipython-dir={folder}"]
    )
    client = manager.client()

    def run(cell):
        messages = []
        seconds, reply = timed(client.execute_interactive, cell, output_hook=messages.append)
        assert reply["content"]["status"] == "ok", reply["content"]
        shown = [each["content"]["data"] for each in messages if each["msg_type"] == "display_data"]
        return seconds, any(LIVE_WIDGET in data.get("text/html", "") for data in shown)

    try:
        client.start_channels()
        client.wait_for_ready(60)
        run("pass")
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
