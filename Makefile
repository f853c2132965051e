PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

PLATFORM_PYTHON ?= python3.13
PLATFORM := .venv-platforms/bin
CORE_TESTS := tests/test_equality.py tests/test_train.py tests/test_survival.py tests/test_promise.py

CUDA := .venv-cuda/bin
CUDA_TORCH ?= torch==2.14.1
ON_A_CARD = $$($(CUDA)/python -c 'import torch; print("" if torch.cuda.is_available() else "tests/cuda/mock_t4/run")') $(CUDA)/python

HAS_GPU := $(shell nvidia-smi --list-gpus 2> /dev/null)

.PHONY: check test test-main test-all test-extended notebooks compiled test-cuda gpu-check test-platforms test-install demo bench race counts tutorials docs lint export

CHANGED_NOTEBOOKS = $$(git ls-files --modified --others --exclude-standard 'nbs/*.ipynb' | xargs -r -n 1 basename | paste -sd '|')
QUICK_TESTS := tests/test_config.py tests/test_run_folder.py tests/test_collators.py

check: lint
	changed=$(CHANGED_NOTEBOOKS); test -z "$$changed" || $(BIN)/python scripts/run_notebooks.py --n-workers 2 --file-re "$$changed"
	$(BIN)/pytest -n 2 --dist loadfile -q $(QUICK_TESTS)

PYTEST := $(BIN)/pytest --dist loadfile --no-loadscope-reorder -q

# Some tests wait for the processes that they start, and the notebooks fill that time.
test: lint
	$(MAKE) --jobs 2 notebooks test-main

test-main: compiled
	$(PYTEST) -n 2 -m "not extended"

test-all: test
	$(MAKE) test-extended

# What `test` leaves out. These need the programs that .ci/run installs, and fail without them.
# Many of them wait, so two cores get three workers.
test-extended: compiled
	$(PYTEST) -n 3 -m extended

# This is nbdev_test, with the libraries imported once for both workers.
notebooks: $(READY)
	$(BIN)/python scripts/run_notebooks.py --n-workers 2

# Tests start many processes, so the source is compiled once.
compiled: $(READY)
	$(BIN)/python -m compileall -q ftnb

# On the machine's GPU, or else on a mock T4. Apart from `test`, since a CUDA build of torch takes 5.5 GB.
test-cuda: .venv-cuda/.installed
	$(ON_A_CARD) -m pytest -n 2 tests/cuda

# With the machine's own Python if that has ftnb, the test tools and a GPU; or else as test-cuda runs.
gpu-check:
	@if $(PYTHON) -c 'import ftnb.launch._launch, hypothesis, torch, xdist; assert torch.cuda.is_available()' 2> /dev/null; then \
		$(PYTHON) benchmarks/gpu_check.py; \
	else \
		$(MAKE) .venv-cuda/.installed && $(ON_A_CARD) benchmarks/gpu_check.py; \
	fi

# Installing ftnb over the platforms' packages must add ftnb and change nothing else.
test-platforms: .venv-platforms/.installed
	$(PLATFORM)/pip freeze --exclude ftnb > .venv-platforms/before.txt
	$(PLATFORM)/pip install --quiet ".[wandb,tensorboard]"
	$(PLATFORM)/pip freeze --exclude ftnb | diff .venv-platforms/before.txt -
	$(PLATFORM)/pytest -n 2 -q $(CORE_TESTS)

test-install: $(READY)
	$(BIN)/python scripts/check_install.py

demo: $(READY)
	$(BIN)/ftnb demo

# A GPU gets the race of full-size models. Without one, a small model races on the CPU.
bench: $(READY)
	$(if $(and $(HAS_GPU),$(if $(FILES),,yes)),$(MAKE) race,$(BIN)/python benchmarks/speed.py $(FILES))
	$(if $(or $(HAS_GPU),$(FILES)),,$(BIN)/python benchmarks/generation.py)
	$(if $(FILES),,$(BIN)/python benchmarks/trees.py)
	$(if $(FILES),,$(BIN)/python benchmarks/pictures.py)

race: .venv-cuda/.installed .venv-unsloth/.installed
	$(CUDA)/python benchmarks/race.py --unsloth $(CURDIR)/.venv-unsloth/bin/python $(HEATS)
	$(if $(HEATS),,$(CUDA)/python benchmarks/generation.py --unsloth $(CURDIR)/.venv-unsloth/bin/python)

counts: .venv-cuda/.installed
	MOCK_T4_DRY=1 $(ON_A_CARD) benchmarks/counts.py $(CASES)

tutorials: $(READY)
	$(BIN)/python scripts/run_tutorials.py nbs/tutorials/0[0-467]_*.ipynb
	$(MAKE) export

docs: $(READY)
	command -v quarto || test -d .venv/quarto || micromamba create --quiet --yes --prefix .venv/quarto --channel conda-forge quarto
	$$(command -v quarto > /dev/null || echo micromamba run --prefix .venv/quarto) $(BIN)/nbdev-docs --symlinks

lint: $(READY)
	$(BIN)/python scripts/check_export.py
	$(BIN)/python scripts/config_reference.py --check
	$(BIN)/python scripts/api_reference.py --check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

export: $(READY)
	$(BIN)/ruff format nbs
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export
	$(BIN)/python scripts/config_reference.py
	$(BIN)/python scripts/api_reference.py

$(READY): settings.ini constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ftnb needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	@# Colab's ipywidgets, beside the current one: the form is tested under both.
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/ipywidgets7 ipywidgets==7.7.1 ipython_genutils==0.2.0 jupyterlab_widgets==1.1.11
	@# And transformers 4, in which servers load merged models.
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/transformers4 transformers==4.57.6 huggingface_hub==0.36.0 tokenizers==0.22.2 peft==0.17.1
	@# And mistral-common, which changes the tokenizer that transformers gives Mistral's models.
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/mistral mistral-common==1.13.1 tiktoken==0.14.0 pydantic-extra-types==2.11.1 pycountry==26.2.16
	touch $@

.venv-cuda/.installed: settings.ini constraints.txt
	$(PYTHON) -m venv .venv-cuda
	grep -v '^torch==' constraints.txt > .venv-cuda/constraints.txt
	$(CUDA)/pip install --quiet --constraint .venv-cuda/constraints.txt $(CUDA_TORCH) pytest pytest-xdist hypothesis --editable .
	touch $@

# Unsloth needs an older transformers than ftnb does.
.venv-unsloth/.installed:
	$(PYTHON) -m venv .venv-unsloth
	.venv-unsloth/bin/pip install --quiet unsloth==2026.10.9 unsloth_zoo==2026.10.9 trl==1.15.0 transformers==5.17.0
	touch $@

.venv-platforms/.installed: settings.ini
	$(PLATFORM_PYTHON) -m venv .venv-platforms
	$(PLATFORM)/python scripts/oldest.py > .venv-platforms/pins.txt
	$(PLATFORM)/pip install --quiet --no-compile --requirement .venv-platforms/pins.txt pytest pytest-xdist hypothesis
	touch $@
