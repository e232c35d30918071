"""The frame that functions receive."""

from tabsdata_lab.tableframe.frame import TableFrame, concat

__all__ = ["TableFrame", "concat"]
