"""Checkpoints' int4, int8 and FP4 tensors to the library's formats, and back."""
