"""The switch that makes a token's bits independent of its batch."""

from anywarp import _native


def set_batch_invariant(mode: bool) -> None:
    """Whether later calls, on every thread, give a token the same bits whatever its batch.

    That covers the count of tokens, its place among them, and the strides and alignment of all but
    the weights. A CUDA graph keeps the mode that it was captured in.
    """
    if not isinstance(mode, bool):
        raise TypeError(f"mode must be a bool, not {type(mode).__name__}")
    _native.set_batch_invariant(mode)


def is_batch_invariant() -> bool:
    """What `set_batch_invariant` last set, or else whether ANYWARP_BATCH_INVARIANT is 1."""
    return _native.is_batch_invariant()
