"""`td.col` and `td.lit`: polars expressions that also take what Tabsdata programs write."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import polars as pl

from tabsdata_lab.tableframe.grok import Column, captures

_OPERATORS = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"),
    *("radd", "rsub", "rmul", "rtruediv", "rfloordiv", "rmod", "rpow", "rand", "ror", "rxor"),
    *("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"),
)


class Expr(pl.Expr):
    """A polars expression that casts ISO text to dates and times, and takes `fmt=`."""

    def cast(self, dtype: Any, **options: Any) -> Expr:
        """As polars' `cast`. ISO 8601 text also casts to Date, Datetime and Time."""
        if not is_parsed_from_text(dtype):
            return _adopted(super().cast(dtype, **options))  # type: ignore[no-any-return]
        target = dtype() if isinstance(dtype, type) else dtype
        return self.pipe_with_dtype(_temporal_cast(target, options))  # type: ignore[return-value]

    @property
    def str(self) -> Any:
        return _Text(super().str, self)

    @property
    def dt(self) -> Any:
        return _Namespace(super().dt)


def is_parsed_from_text(dtype: object) -> bool:
    return (dtype if isinstance(dtype, type) else type(dtype)) in (pl.Date, pl.Datetime, pl.Time)


def _temporal_cast(target: Any, options: dict[str, Any]) -> Callable[[pl.Expr, Any], pl.Expr]:
    # Polars pickles this function with a saved expression, so it uses nothing of this module's.
    def cast(column: pl.Expr, dtype: Any) -> pl.Expr:
        if dtype != pl.String:
            return column.cast(target, **options)
        strict = options.get("strict", True)
        if target == pl.Time:
            column = column.str.replace(r"^(\d\d:\d\d)$", "${1}:00")
            return column.str.to_time("%H:%M:%S%.f", strict=strict)
        if target == pl.Date:
            time = r"[T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d(:?\d\d)?)?$|Z$"
            return column.str.replace(time, "").str.to_date("%Y-%m-%d", strict=strict)
        # Each step fills in a part that ISO 8601 lets a writer leave out.
        moment = (
            column.str.replace(r"^(\d{4}-\d\d-\d\d)Z?$", "${1}T00:00")
            .str.replace(r"^(\d{4}-\d\d-\d\d) ", "${1}T")
            .str.replace(r"(T\d\d:\d\d)([Z+-]|$)", "${1}:00${2}")
            .str.replace(r"(T[\d:.]+)$", "${1}Z")
            .str.to_datetime("%Y-%m-%dT%H:%M:%S%.f%#z", time_unit=target.time_unit, strict=strict)
        )
        if target.time_zone is None:
            return moment.dt.replace_time_zone(None)
        return moment.dt.convert_time_zone(target.time_zone)

    return cast


def _adopted(result: Any) -> Any:
    return Expr._from_pyexpr(result._pyexpr) if type(result) is pl.Expr else result


def _adopting(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        return _adopted(method(*args, **kwargs))

    return call


# Polars returns its own class from every method, which would end the extras after one step.
for _name, _method in vars(pl.Expr).items():
    _is_chained = not _name.startswith("_") or _name.strip("_") in _OPERATORS
    if _is_chained and isinstance(_method, FunctionType) and _name not in vars(Expr):
        setattr(Expr, _name, _adopting(_method))


class _Namespace:
    def __init__(self, polars: object) -> None:
        self._polars = polars

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._polars, name)
        if not callable(method):
            return method

        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            if "fmt" in kwargs:
                kwargs["format"] = kwargs.pop("fmt")
            return _adopted(method(*args, **kwargs))

        return call

    def __dir__(self) -> list[str]:
        return [*dir(self._polars), *dir(type(self))]


class _Text(_Namespace):
    def __init__(self, polars: object, column: pl.Expr) -> None:
        super().__init__(polars)
        self._column = column

    def grok(self, pattern: str, schema: Mapping[str, Column]) -> Any:
        """For each line, a list of the captures that `schema` names, as text."""
        found = captures(self._column, pattern, schema)
        return _adopted(
            pl.concat_list(found.struct.unnest()).alias(self._column.meta.output_name())
        )


class _Col:
    """Refer to a column: `td.col("amount")`, or `td.col.amount`."""

    def __call__(self, name: Any, *more_names: Any) -> Expr:
        return _adopted(pl.col(name, *more_names))  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Expr:
        if name.startswith("__"):
            raise AttributeError(name)
        return self(name)


col = _Col()


def lit(value: Any, dtype: Any = None, *, allow_object: bool = False) -> Expr:
    """A literal value, as `pl.lit`."""
    return _adopted(pl.lit(value, dtype, allow_object=allow_object))  # type: ignore[no-any-return]
