"""The `tdlab` command. Data goes to standard output, and all else to standard error."""

from tabsdata_lab.cli.program import main

__all__ = ["main"]
