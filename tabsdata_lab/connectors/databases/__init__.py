"""Databases, as sources and destinations."""
