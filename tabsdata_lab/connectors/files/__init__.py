"""Files as sources and destinations: one reader and one writer, wherever the files are kept."""
