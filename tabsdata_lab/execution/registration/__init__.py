"""Taking functions into a lab, and out again."""
