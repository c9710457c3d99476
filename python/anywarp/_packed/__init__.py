"""Checkpoints' int4 and FP4 tensors to the library's packed bytes and back."""
