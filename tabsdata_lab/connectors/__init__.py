"""The two plugin base classes, and every built-in connector as a plugin."""
