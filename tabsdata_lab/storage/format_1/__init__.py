"""Reading the catalog of format 1, to bring it to format 2."""
