"""DuckDB over stored versions: SQL, diffs, pages and profiles."""
