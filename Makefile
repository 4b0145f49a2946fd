PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
# DeepSpeed compiles its ops here. In the shared default folder, two installs would keep rebuilding each other's.
export TORCH_EXTENSIONS_DIR ?= $(abspath $(VENV))/extensions

.PHONY: demo test lint bench

demo: $(VENV)/installed
	accelerate launch --config_file configs/accelerate/cpu-zero3.yaml -m sharded_sf.pretrain \
		--config configs/train/demo.yaml --steps 200 --output_dir runs/demo

test: $(VENV)/installed
	$(VENV)/bin/pytest -q

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

bench: $(VENV)/installed
	$(VENV)/bin/python -m benchmarks

# torch goes in first, because DeepSpeed's build looks for it.
$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet -c constraints.txt torch
	$(VENV)/bin/pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@
