"""The values of a function's parameters in one run."""

from __future__ import annotations

from typing import Any

from tabsdata_lab.functions.loader import Code
from tabsdata_lab.model.parameters import Clock, body_defaults
from tabsdata_lab.worker.task import Task


def bound_values(task: Task, code: Code) -> tuple[dict[str, Any], dict[str, Any]]:
    """All of the function's parameters, and the keywords to call its body with.

    Defaults come from the code, since a spec leaves out those that may not be stored in clear.
    """
    of_body = body_defaults(code.body) if code.body and task.spec.params else {}
    defaults, values, keywords = of_body | code.params, {}, {}
    for param in task.spec.params:
        name, default = param.name, defaults.get(param.name)
        if name in task.params:
            values[name] = param.parse(task.params[name])
        else:
            values[name] = default.at(task.scheduled_at) if isinstance(default, Clock) else default
        if name in of_body and values[name] is not default:
            keywords[name] = values[name]
    return values, keywords
