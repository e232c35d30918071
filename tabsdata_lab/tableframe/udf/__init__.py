"""Python functions over the columns of a frame."""
