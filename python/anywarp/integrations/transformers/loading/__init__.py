"""`anywarp.load_model`: a published checkpoint, whose quantised weights the C reader loads."""
