# The runs of `make test-vllm`, longest first. Each keeps to one processor, so they go side by side.

# PYTEST_IN(release): vLLM finds a plugin through an installed package. Its compiled part is abi3,
# so this build's serves every release.
PYTEST_IN = PYTHONPATH="$(BUILD)/vllm-site:$(BUILD)/python" ANYWARP_BIN="$(BUILD)/anywarp" \
            "$(VENV)/vllm-$(1)/bin/python" -m pytest -q -rs

# PyTorch's idle threads would spin, and slow the other runs.
export OMP_WAIT_POLICY = passive

RUNS = newest middle transformers oldest
.PHONY: all $(RUNS)
all: $(RUNS)

newest:
	$(call PYTEST_IN,0.36) tests/vllm --ignore tests/vllm/test_replaced.py

middle:
	$(call PYTEST_IN,0.26) tests/vllm/test_models.py tests/vllm/test_families.py \
	    tests/vllm/test_int4.py::test_each_format_runs_as_whole_blocks_and_is_held_once \
	    tests/vllm/test_int4.py::test_dummy_weights_are_replaced_where_they_lay \
	    tests/vllm/test_fp4.py::test_each_format_runs_as_a_whole_block_and_is_held_once \
	    "tests/vllm/test_fp8.py::test_each_format_runs_in_place_and_allows_what_vllm_rounds[block]" \
	    "tests/vllm/test_fp8.py::test_each_format_runs_in_place_and_allows_what_vllm_rounds[modelopt]" \
	    tests/vllm/test_engine.py tests/vllm/test_serve.py -k "not two_ranks"

# vLLM 0.36 brings the newest transformers and PyTorch, and `make test` has the oldest.
transformers:
	$(call PYTEST_IN,0.36) tests/python/patch tests/python/command/test_transformers.py \
	    tests/python/command/test_families.py::test_as_published_and_as_transformers_holds_it \
	    tests/python/command/test_families.py::test_defaults_are_transformers_own \
	    -k "not pretrained and not import_alone"

oldest:
	$(call PYTEST_IN,0.6) tests/vllm/test_loading.py tests/vllm/test_replaced.py
