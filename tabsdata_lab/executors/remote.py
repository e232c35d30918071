"""The two ends of a run on a cluster, which the Dask and Kubernetes executors share.

A `RemoteRun` stays with the coordinator. A `RemoteRunner` on the cluster fetches the task's files, runs
it in a worker process and stores what it wrote. A `Channel` joins them. An executor adds a way to
start the runner, a transport for the channel, and a `RunStorage`.
"""

from __future__ import annotations

import base64
import itertools
import os
import pickle
import queue
import re
import tempfile
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

from tabsdata_lab.exceptions import TabsdataError, did_you_mean
from tabsdata_lab.executors import Event, Post, failure
from tabsdata_lab.executors.channel import Channel, Message, ProtocolError, parse_event, paths_in
from tabsdata_lab.executors.local import WorkerPool
from tabsdata_lab.executors.process import MOST_LOG_BYTES_AT_ONCE, OMITTED
from tabsdata_lab.storage.folder import PARTS, SCRATCH
from tabsdata_lab.worker.remote_task import RemoteTask
from tabsdata_lab.worker.task import Task

TICK_SECONDS = 0.1
STOP_SECONDS = 30  # for a stopped run to send its last output, and what its source gave
RETRY_ADVICE = "Recover the plan, or give the function retries."

_MOST_UNREAD_ANSWERS = 64
_MOST_ASKED_CHARACTERS = 2 << 20  # of the names that a run asks for and the secrets that it reads
_SHORTEST_ASK = 200  # what any request counts as, so that their number is bounded too
# These describe the machine and hold no credential. A run has them beside the declared ones.
_HOST_VARIABLES = (
    *("HOME", "LANG", "LD_LIBRARY_PATH", "PATH", "SSL_CERT_DIR", "SSL_CERT_FILE", "SYSTEMROOT"),
    *("TMPDIR", "MKL_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"),
)

_SHARED_DEFAULTS = {"environment": "", "lease": "60", "start_timeout": "600"}
_A_DAY = 86_400
_SIZE = r"(\d{1,15}(?:\.\d{1,3})?)([KMGT]i|[kMGT])?"
_VARIABLE = r"[A-Za-z_][A-Za-z0-9_]*"


class NonRetryableError(TabsdataError):
    """Trying the run again cannot help."""


class Options:
    """Parses an executor's options from text. `defaults` has those that are its own."""

    def __init__(self, executor: str, given: Mapping[str, str], defaults: dict[str, str]) -> None:
        self._executor = executor
        known = _SHARED_DEFAULTS | defaults
        for name in given.keys() - known.keys():
            advice = did_you_mean(name, known) or f"It has {', '.join(sorted(known))}."
            raise TabsdataError(f"The {executor} executor has no option {name!r}. {advice}")
        self._values = known | dict(given)
        self.lease = self.seconds("lease", least=2)
        self.start_timeout = self.seconds("start_timeout")
        names = self.text(
            "environment",
            rf"({_VARIABLE}([ ,]+{_VARIABLE})*)?",
            "the names of variables without their values, such as 'TZ,API_TOKEN'",
        )
        self.variables: list[str] = re.findall(_VARIABLE, names)

    def text(self, name: str, pattern: str, wanted: str) -> str:
        value = str(self._values[name]).strip()
        if not re.fullmatch(pattern, value):
            raise self.invalid(name, wanted)
        return value

    def seconds(self, name: str, least: int = 1, most: int = _A_DAY) -> int:
        wanted = f"a whole number of seconds from {least} to {most:,}"
        value = int(self.text(name, r"\d{1,9}", wanted))
        if not least <= value <= most:
            raise self.invalid(name, wanted)
        return value

    def size(self, name: str) -> int:
        """In bytes, from a size as Kubernetes spells it."""
        number, unit = re.findall(_SIZE, self.text(name, _SIZE, "a size such as 512Mi or 4Gi"))[0]
        power = "KMGT".index(unit[0].upper()) + 1 if unit else 0
        return int(Decimal(number) * (1024 if unit.endswith("i") else 1000) ** power)

    def invalid(self, name: str, wanted: str) -> TabsdataError:
        # The value is not quoted: it may be a secret, given in the wrong place.
        problem = "is not valid" if self._values[name] else "is missing"
        return TabsdataError(
            f"The option {name!r} of the {self._executor} executor {problem}. Give {wanted}."
        )


@cache
def versions() -> dict[str, str]:
    """The releases that must be the same at both ends."""
    return {name: version(name) for name in ("tabsdata-lab", "polars", "duckdb")}


class RemoteRun(ABC):
    """The coordinator's end of one attempt.

    One thread runs the transport and another handles its messages, so that heartbeats go on while
    a large upload is being checked.
    """

    def __init__(self, task: Task, post: Post, options: Options, channel: Channel) -> None:
        self.task, self.post, self.options, self.channel = task, post, options, channel
        self.ended = threading.Event()
        self._lock = threading.Lock()
        self._transport_error: TabsdataError | None = None
        self._task_sent = False
        self._stop_deadline = float("inf")
        self._asked = 0
        reads_source = task.spec.kind == "publisher" and task.source is None
        reads_source = reads_source and task.action != "release"
        self._expected_once = {"started", "read"} if reads_source else {"started"}
        self._thread = threading.Thread(target=self._supervise, daemon=True, name="tdlab run")

    @property
    @abstractmethod
    def location(self) -> str:
        """Where the run is, as the subject of an error message."""

    @abstractmethod
    def run_transport(self) -> None:
        """Start the runner, keep the channel going until `ended` is set, and clean up.

        Raises if the runner cannot be started or is lost.
        """

    @abstractmethod
    def storage_settings(self) -> Any:
        """What the runner needs to make its `RunStorage`."""

    def accept_files(self, event: Event, message: Message) -> None:
        """Check the files that an event names, before it is passed on."""
        return

    def sign_urls(self, request: Message) -> list[str]:
        """Answer a "wants" message."""
        raise ProtocolError("an event is malformed")

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Returns once the run can write no more, or after `STOP_SECONDS`."""
        with self._lock:
            self._stop_deadline = min(self._stop_deadline, time.monotonic() + STOP_SECONDS)
            if not self._task_sent:
                self.ended.set()  # now it never will be sent, so nothing can write
                return
        self.channel.send({"kind": "stop"})
        self._thread.join(STOP_SECONDS + 1)

    def join(self, timeout: float) -> None:
        self._thread.join(timeout)

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def show_waiting(self, phase: str) -> None:
        """Say what a run that has not begun is waiting for."""
        if not self._task_sent:
            self.post({"kind": "progress", "status": {"phase": phase}})

    def _supervise(self) -> None:
        transport = threading.Thread(target=self._transport, daemon=True, name="tdlab transport")
        transport.start()
        try:
            outcome = self._await_outcome()
        except Exception as error:
            final = isinstance(error, NonRetryableError | ProtocolError)
            outcome = failure(str(_as_tabsdata_error(error)), final=final)
        self.ended.set()
        self.channel.wakeup.set()
        transport.join()  # so that a retry starts only once this attempt has been cleaned up
        self.post(outcome)

    def _transport(self) -> None:
        try:
            self.run_transport()
        except Exception as error:
            self._transport_error = _as_tabsdata_error(error)

    def _await_outcome(self) -> Event:
        while not self.ended.is_set() and time.monotonic() < self._stop_deadline:
            error = self._transport_error  # read first, so that earlier messages are all handled
            try:
                messages = self.channel.inbox.get(timeout=0 if error else TICK_SECONDS)
            except queue.Empty:
                if error:
                    raise error from None
                continue
            for message in messages:
                if outcome := self._handle(message):
                    return outcome
        raise TabsdataError("It was stopped.")

    def _handle(self, message: Message) -> Event | None:
        """Returns the event that ends the run, and posts any other."""
        if not self._task_sent:
            self._check_versions(message)
            self._send_task()
            return None
        if message.get("kind") == "wants":
            self._reply_to(message)(self.sign_urls(message))
            return None
        event = parse_event(message, self.task)
        if event["kind"] == "started" and "started" not in self._expected_once:
            return None  # it would put off the timeout
        if event["kind"] == "read" and "read" not in self._expected_once:
            raise ProtocolError("it reports a source that it was not to read")
        self._expected_once.discard(event["kind"])
        if event["kind"] == "succeeded" and "read" in self._expected_once:
            raise ProtocolError("it ended without reading its source")
        if event["kind"] == "asks":
            self._asked += max(len(event["text"]), _SHORTEST_ASK)
            if self._asked > _MOST_ASKED_CHARACTERS:
                raise NonRetryableError(
                    "It read more secrets than a remote run may. Read each only once."
                )
            event["reply"] = self._reply_to(message)
        self.accept_files(event, message)
        if event["kind"] in ("succeeded", "failed"):
            return event
        self.post(event)
        return None

    def _check_versions(self, hello: Message) -> None:
        theirs = hello.get("versions")
        if not isinstance(theirs, dict):
            raise ProtocolError("it did not say what it runs on")
        if differing := [name for name, own in versions().items() if theirs.get(name) != own]:
            there = ", ".join(f"{name} {theirs.get(name)!s:.40}" for name in differing)
            here = ", ".join(f"{name} {versions()[name]}" for name in differing)
            raise NonRetryableError(
                f"{self.location} has {there}, and this process has {here}. Install the same "
                "versions in both."
            )

    def _send_task(self) -> None:
        given = self.task.environment
        declared = {name: given[name] for name in self.options.variables if name in given}
        task = replace(self.task, environment=declared, import_path=[])
        pickled = base64.b64encode(pickle.dumps((task, self.storage_settings()))).decode()
        with self._lock:
            if not self.ended.is_set():
                self._task_sent = True
                self.channel.send({"kind": "task", "task": pickled})

    def _reply_to(self, request: Message) -> Callable[[Any], None]:
        """A function that sends the answer to a request."""
        number = request.get("number")
        if type(number) is not int or self.channel.backlog > _MOST_UNREAD_ANSWERS:
            raise ProtocolError("it asks without waiting for answers")
        return lambda value: self.channel.send(
            {"kind": "answer", "number": number, "answer": value}
        )


def _as_tabsdata_error(error: Exception) -> TabsdataError:
    if isinstance(error, TabsdataError):
        return error
    return TabsdataError(f"Its executor could not go on: {type(error).__name__}: {error}")


class ActiveRuns:
    """An executor's attempts that are under way, or are still being cleaned up."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runs: list[RemoteRun] = []

    def start(self, run: RemoteRun) -> Callable[[], None]:
        """Returns the function that stops it."""
        with self._lock:
            self._runs = [*(other for other in self._runs if other.is_alive), run]
            run.start()
        return run.stop

    def stop_all(self) -> None:
        with self._lock:
            runs, self._runs = self._runs, []
        for run in runs:
            run.stop()
        for run in runs:
            run.join(STOP_SECONDS)


class RunStorage(Protocol):
    """How a runner gets a task's files, and stores the new ones."""

    keeps_files: bool  # whether what a run writes to an absolute path outlives it

    def fetch(self, task: Task, scratch: Path) -> Path:
        """Returns a root that has the task's files. `scratch` is removed after the run."""

    def store(self, paths: list[str], event: Event) -> None:
        """Store the new files of an event, which is sent only after that."""


def new_root(task: Task, scratch: Path) -> Path:
    """An empty folder that is laid out as the lab's is, for the task's files."""
    root = scratch / "lab"
    for path in (f"{PARTS}/", f"{task.staging}/{SCRATCH}/", *task.files()):
        (root / path.rpartition("/")[0]).mkdir(parents=True, exist_ok=True)
    return root


class RemoteRunner:
    """The cluster's end of one attempt. The caller keeps the channel's transport going.

    Args:
        open_storage: Takes what `RemoteRun.storage_settings` gave.
        parent: Where the run's scratch folder goes.
    """

    def __init__(
        self,
        channel: Channel,
        pool: WorkerPool,
        open_storage: Callable[[Any], RunStorage],
        parent: Path,
    ) -> None:
        self._channel, self._pool = channel, pool
        self._open_storage, self._parent = open_storage, parent
        self._lock = threading.RLock()
        self._events: queue.Queue[Event] = queue.Queue()
        self._numbers = itertools.count()
        self._awaiting: dict[int, Callable[[Any], object]] = {}
        self._log = ""
        self._status: dict[str, Any] | None = None
        self._status_sent: dict[str, Any] | None = None
        self._stop_worker: Callable[[], None] | None = None
        self._halt_reason: str | None = None
        pool.warm()
        channel.send({"kind": "hello", "versions": versions()})

    def run(self, lease: float) -> bool:
        """Serve the coordinator until the run ends. Returns whether its outcome was delivered."""
        channel = self._channel
        while not channel.is_finished:
            if channel.disconnected or channel.silence > lease:
                self.halt("It lost touch with its plan, and stopped.")
                return False
            with suppress(queue.Empty):
                for message in channel.inbox.get(timeout=TICK_SECONDS):
                    self._handle(message)
        return True

    def halt(self, reason: str) -> None:
        """Kill the worker process. Its last output, and what its source gave, are still sent."""
        with self._lock:
            self._halt_reason = self._halt_reason or reason
            stop = self._stop_worker
        if stop:
            stop()
            self._events.put(failure(reason))
        else:
            self._finish(failure(reason))

    def ask(self, request: Message, on_answer: Callable[[Any], object]) -> None:
        """Send a request to the coordinator, without waiting for the answer."""
        with self._lock:
            number = next(self._numbers)
            self._awaiting[number] = on_answer
        self._channel.send({**request, "number": number})

    def _handle(self, message: Message) -> None:
        match message["kind"]:
            case "task":
                pickled = message["task"]
                threading.Thread(target=self._run_task, args=(pickled,), daemon=True).start()
            case "answer":
                self._awaiting.pop(message["number"])(message["answer"])
            case "stop":
                self.halt("It was stopped.")

    def _run_task(self, pickled: str) -> None:
        try:
            with tempfile.TemporaryDirectory(dir=self._parent, ignore_cleanup_errors=True) as name:
                try:
                    task, settings = pickle.loads(base64.b64decode(pickled))
                    storage = self._open_storage(settings)
                    self._finish(self._attempt(task, storage, Path(name).resolve()))
                finally:
                    if self._stop_worker:
                        self._stop_worker()
        except TabsdataError as error:
            self._finish(failure(str(error)))
        except Exception as error:
            self._finish(failure(f"Its runner could not go on: {type(error).__name__}: {error}"))

    def _attempt(self, task: Task, storage: RunStorage, scratch: Path) -> Event:
        self._channel.send({"kind": "progress", "status": {"phase": "fetching"}}, urgent=False)
        own = {name: os.environ[name] for name in _HOST_VARIABLES if name in os.environ}
        root, folder = storage.fetch(task, scratch), scratch / "work"
        folder.mkdir()
        changes: dict[str, Any] = {"root": str(root), "environment": own | task.environment}
        remote = RemoteTask(
            **vars(task) | changes, scratch=str(folder), keeps_files=storage.keeps_files
        )
        with self._lock:
            if self._halt_reason:
                return failure(self._halt_reason)
            self._stop_worker = self._pool.submit(remote, self._on_event)
        stored = set(task.files())
        while True:
            try:
                event = self._events.get(timeout=TICK_SECONDS)
            except queue.Empty:
                if not self._channel.backlog:
                    self._flush_output()
                continue
            if self._halt_reason and event["kind"] in ("succeeded", "failed"):
                return failure(self._halt_reason)
            if paths := [path for path in paths_in(event) if path not in stored]:
                storage.store(paths, event)
                stored.update(paths)
            if event["kind"] in ("succeeded", "failed"):
                return event
            if reply := event.pop("reply", None):
                self.ask(event, reply)
            else:
                self._channel.send(event, urgent=event["kind"] == "read")

    def _on_event(self, event: Event) -> None:
        """Output and progress are merged while the channel is busy, so that a flood stays small."""
        with self._lock:
            if event["kind"] == "log":
                log, most = self._log + event["text"], MOST_LOG_BYTES_AT_ONCE
                self._log = log if len(log) < 3 * most else log[:most] + OMITTED + log[-most:]
            elif event["kind"] == "progress":
                self._status = event["status"]
            else:
                self._status = None
                self._flush_output()
                self._events.put(event)

    def _flush_output(self) -> None:
        with self._lock:
            if self._log:
                self._events.put({"kind": "log", "text": self._log})
            if self._status and self._status != self._status_sent:
                self._events.put({"kind": "progress", "status": self._status})
            self._log, self._status_sent = "", self._status

    def _finish(self, event: Event) -> None:
        self._channel.send(event, last=True)
