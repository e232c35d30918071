"""A real IPython shell in this process, and real kernels in their own. Both have `run`."""

import re
import sys
from dataclasses import dataclass, field

import pytest
from IPython.core.interactiveshell import InteractiveShell
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager
from traitlets.config import Config

COLOURS = re.compile(r"\x1b\[[0-9;]*m")
SECONDS = 60


@dataclass
class Cell:
    """What running a cell showed. `error` is its traceback as the user reads it."""

    shown: list[str] = field(default_factory=list)
    error: str | None = None
    value: object = None  # only in a shell
    bundles: list[dict] = field(default_factory=list)  # only in a kernel

    @property
    def text(self):
        return "\n".join(self.shown)


class Runner:
    def run(self, code):
        cell = self.attempt(code)
        assert cell.error is None, cell.error
        return cell

    def fail(self, code):
        cell = self.attempt(code)
        assert cell.error is not None, f"the cell did not fail: {cell.text}"
        return cell.error


class Shell(Runner):
    def __init__(self, ipython):
        self.ipython, self.variables = ipython, ipython.user_ns
        ipython._showtraceback = self._note_error
        ipython.display_pub.publish = lambda data, **_: self._note(data)
        ipython.displayhook.write_format_data = lambda data, _: self._note(data)

    def attempt(self, code):
        self._cell = Cell()
        result = self.ipython.run_cell(code, store_history=True)
        assert result.success == (self._cell.error is None)
        self._cell.value = result.result
        return self._cell

    def _note(self, data):
        if "text/plain" in data:
            self._cell.shown.append(data["text/plain"])

    def _note_error(self, kind, error, lines):
        self._cell.error = COLOURS.sub("", "\n".join(lines))


class Kernel(Runner):
    def __init__(self):
        # With no folders to search, the kernel is this very Python.
        self.manager = KernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
        self.manager.start_kernel()
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(SECONDS)

    def attempt(self, code):
        return self.finish(self.start(code))

    def start(self, code):
        return self.client.execute(code, stop_on_error=False)

    def finish(self, request):
        cell = Cell()
        while True:
            message = self.client.get_iopub_msg(timeout=SECONDS)
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != request:
                continue
            if kind == "stream":
                cell.shown.append(content["text"].rstrip("\n"))
            elif kind in ("display_data", "execute_result"):
                cell.bundles.append(content["data"])
                cell.shown += filter(None, [content["data"].get("text/plain")])
            elif kind == "error":
                cell.error = COLOURS.sub("", "\n".join(content["traceback"]))
            elif kind == "status" and content["execution_state"] == "idle":
                break
        # The reply's status is what makes Run All stop.
        reply = self.client.get_shell_msg(timeout=SECONDS)
        while reply["parent_header"]["msg_id"] != request:
            reply = self.client.get_shell_msg(timeout=SECONDS)
        assert (reply["content"]["status"] == "ok") == (cell.error is None)
        return cell

    def complete(self, code):
        return self.client.complete(code, reply=True, timeout=SECONDS)["content"]["matches"]

    def stop(self):
        if self.manager.has_kernel:
            self.client.stop_channels()
            self.manager.shutdown_kernel()


@pytest.fixture(autouse=True)
def own_profile(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path_factory.mktemp("ipython")))


@pytest.fixture
def shell(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    ipython = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    shell = Shell(ipython)
    shell.run("%load_ext tabsdata_lab")
    yield shell
    if (workspace := ipython.meta["tabsdata_lab"]).has_lab:
        workspace.lab.close()
    ipython.cleanup()
    InteractiveShell.clear_instance()


@pytest.fixture
def start_kernel():
    """Starts a kernel in the test's folder, with the extension loaded."""
    started = []

    def start():
        started.append(Kernel())
        started[-1].run("%load_ext tabsdata_lab")
        return started[-1]

    yield start
    for kernel in started:
        kernel.stop()


@pytest.fixture
def kernel(start_kernel):
    return start_kernel()


@pytest.fixture
def orders(shell, tmp_path):
    """The shell, with one version of `orders` from `load`."""
    (tmp_path / "orders.csv").write_text("id,city,amount\n1,Oslo,10\n2,Lima,200\n")
    shell.run('%td_publisher "orders.csv", td.Table("orders", key="id"), name="load", run=True')
    return shell
