"""The requests, behind Jupyter's own authentication, authorizer and XSRF check."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable
from typing import Any

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from jupyter_server.utils import url_path_join
from tornado import web

from tabsdata_lab.exceptions import Conflict, NotFound, TabsdataError
from tabsdata_lab.jupyter import answers
from tabsdata_lab.jupyter.root import OutsideRoot, Root
from tabsdata_lab.jupyter.tutorials import copy_tutorials

_STATUSES: dict[type, int] = {OutsideRoot: 403, NotFound: 404, Conflict: 409}


class Handler(APIHandler):
    # A lab is files under the root, so whoever may not read or write those may not here either.
    auth_resource = "contents"

    def initialize(self, root: Root) -> None:
        self.root = root
        # Polling must not keep a hub from stopping an idle server.
        self._track_activity = self.request.method != "GET"

    @property
    def place(self) -> answers.Place:
        opened = self.get_query_argument("opened", None, strip=False)
        kernel = self.get_query_argument("kernel", None)
        return answers.Place(
            self.root, self.given("notebook"), opened, kernel is not None, self._process_of(kernel)
        )

    def _process_of(self, kernel: str | None) -> int | None:
        """A kernel on another machine has none."""
        if kernel is None or kernel not in self.kernel_manager:
            return None
        provisioner = getattr(self.kernel_manager.get_kernel(kernel), "provisioner", None)
        return getattr(provisioner, "pid", None)

    def given(self, name: str) -> str:
        return self.get_query_argument(name, strip=False)

    async def answer(self, call: Callable[..., Any], *arguments: Any) -> None:
        try:
            text = await asyncio.to_thread(lambda: _as_json(call(*arguments)))
        except (TabsdataError, OSError) as error:
            self.set_status(_STATUSES.get(type(error), 400))
            text = json.dumps({"message": str(error)})
        self.finish(text)


class LabHandler(Handler):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        await self.answer(answers.overview, self.place, self.get_query_argument("since", None))


class TableHandler(Handler):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        await self.answer(answers.table, self.place, self.given("table"))


class PlanHandler(Handler):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        await self.answer(answers.plan, self.place, self.given("plan"))


class CancelHandler(Handler):
    @web.authenticated
    @authorized
    async def post(self) -> None:
        await self.answer(answers.cancel, self.place, self.given("plan"))


class TutorialsHandler(Handler):
    @web.authenticated
    @authorized
    async def post(self) -> None:
        await self.answer(copy_tutorials, self.root, self.given("folder"))


def routes(base_url: str, root_dir: str) -> list[Any]:
    handlers = {
        "lab": LabHandler,
        "table": TableHandler,
        "plan": PlanHandler,
        "cancel": CancelHandler,
        "tutorials": TutorialsHandler,
    }
    shared = {"root": Root(root_dir)}
    return [
        (url_path_join(base_url, "tabsdata-lab", name), handler, shared)
        for name, handler in handlers.items()
    ]


def _as_json(answer: Any) -> str:
    # A plugin may report an infinite total, for which JSON has no word.
    text = json.dumps(answer, default=lambda moment: moment.isoformat())
    return json.dumps(json.loads(text, parse_constant=lambda _: None))
