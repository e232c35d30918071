"""Column selectors. These are polars' own."""

from polars.selectors import *  # noqa: F403
from polars.selectors import object as object
