"""Secrets, Connections, and the keys that protect what a lab stores."""
