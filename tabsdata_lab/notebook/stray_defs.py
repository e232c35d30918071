"""Refusing a cell whose function would be ignored, because its magic has one % and not two."""

from __future__ import annotations

import ast

from IPython.core.error import InputRejected

from tabsdata_lab.exceptions import DecoratorConfigurationError
from tabsdata_lab.notebook.continuation import LINE_FORMS


class StrayDef(DecoratorConfigurationError, InputRejected):
    """IPython runs nothing of a cell that is rejected with this."""


class StrayDefCheck(ast.NodeTransformer):
    """The line form passes data through, so it would export what the def was meant to hold back."""

    def visit_Module(self, cell: ast.Module) -> ast.Module:
        magic = None
        for statement in cell.body:
            magic = _line_form(statement) or magic
            if magic and isinstance(statement, ast.FunctionDef) and _is_unused(statement, cell):
                raise StrayDef(
                    f"%{magic}, with one %, passes data through as it is, and would ignore "
                    f"{statement.name}. To apply it, start the cell with %%{magic}. Otherwise, "
                    "move the def to another cell."
                )
        return cell


def _line_form(statement: ast.stmt) -> str | None:
    match getattr(statement, "value", None):
        case ast.Call(ast.Attribute(attr="run_line_magic"), [ast.Constant(str(name)), _]):
            return name if name in LINE_FORMS else None
    return None


def _is_unused(function: ast.FunctionDef, cell: ast.Module) -> bool:
    names = (node.id for node in ast.walk(cell) if isinstance(node, ast.Name))
    return not function.decorator_list and function.name not in names
