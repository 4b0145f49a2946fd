PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
# DeepSpeed compiles its ops here. In the shared default folder, two installs would keep rebuilding each other's.
export TORCH_EXTENSIONS_DIR ?= $(abspath $(VENV))/extensions

.PHONY: demo test quick test-gpu lint bench

demo: $(VENV)/installed
	accelerate launch --config_file configs/accelerate/cpu-zero3.yaml -m sharded_sf.pretrain \
		--config configs/train/demo.yaml --steps 200 --output_dir runs/demo

test: $(VENV)/installed
	$(VENV)/bin/pytest -q -n 2 --dist loadfile --no-loadscope-reorder

# The optimizers and the checkpoint format in one process, for use while editing.
quick: $(VENV)/installed
	$(VENV)/bin/pytest -q -m "not ranks" tests/optim tests/muon tests/format tests/following/test_events.py \
		tests/following/test_hard_cases.py tests/following/test_lifetimes.py tests/test_architecture.py

test-gpu: $(VENV)/installed
	SHARDED_SF_TEST_DEVICE=cuda $(VENV)/bin/pytest -q tests/kernels tests/test_gpu.py

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: $(VENV)/installed
	$(VENV)/bin/python -m benchmarks

# torch goes in first, because DeepSpeed's build looks for it. Of torchtitan the tests need only the optimizer
# container, and its other requirements conflict with ours.
$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet -c constraints.txt torch
	$(VENV)/bin/pip install --quiet -c constraints.txt -e ".[dev]"
	$(VENV)/bin/pip install --quiet --no-deps torchtitan==0.4.0 spmd_types==0.3.1
	touch $@
