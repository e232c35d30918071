"""Tabby, the lab's own agent."""
