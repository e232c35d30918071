"""The executor that a lab's settings name."""

from __future__ import annotations

from tabsdata_lab.exceptions import TabsdataError
from tabsdata_lab.execution.executors import Executor
from tabsdata_lab.execution.executors.fetching import OwnWorkers
from tabsdata_lab.security.settings import Settings
from tabsdata_lab.storage.folder import Folder


def choose_executor(settings: Settings, folder: Folder, *, reuse: bool) -> Executor:
    name, options = settings.executor, settings.executor_options
    if name == "dask":
        from tabsdata_lab.execution.executors.dask import DaskExecutor

        return DaskExecutor(options, folder, reuse=reuse)
    if name == "kubernetes":
        from tabsdata_lab.execution.executors.kubernetes import KubernetesExecutor

        return KubernetesExecutor(options, folder)
    if name != "local":
        raise TabsdataError(f"There is no executor {name!r}. Choose local, dask or kubernetes.")
    if options:
        raise TabsdataError(
            "The local executor has no options. Name the executor that they are for."
        )
    return OwnWorkers(folder, reuse=reuse)
