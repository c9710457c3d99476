"""Quantised weights that transformers has loaded, and that `patch` must prepare."""
