"""Saving a function with all that it uses, so that it runs in another process tomorrow."""
