"""The key that protects what a lab stores of its functions."""
