"""anywarp inside transformers and vLLM. Neither is imported until it is in use."""
