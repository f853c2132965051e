PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: test demo bench lint export

test: lint
	OMP_NUM_THREADS=1 $(BIN)/nbdev_test --n-workers 2
	$(BIN)/pytest -n 2 -q

demo: $(READY)
	$(BIN)/ftnb demo

bench: $(READY)
	$(BIN)/python benchmarks/speed.py $(FILES)
	CUDA_VISIBLE_DEVICES= $(BIN)/python benchmarks/counts.py $(FILES)

lint: $(READY)
	$(BIN)/python scripts/check_export.py
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

export: $(READY)
	$(BIN)/ruff format nbs
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

$(READY): settings.ini constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ftnb needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	@# Colab's ipywidgets, beside the current one: the form is tested under both.
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/ipywidgets7 ipywidgets==7.7.1 ipython_genutils==0.2.0
	touch $@
