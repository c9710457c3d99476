"""What stock vLLM 0.26 runs on Hopper, put together from its own parts."""
