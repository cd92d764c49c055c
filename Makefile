# Every target sets up what it needs in .venv.
#   VENV=folder         another place for it
#   PYTHON=python3.12   the interpreter that makes it
#   CUDA=12             the CUDA major version; by default the driver's
#   PYTEST_ARGS="-k x"  more arguments for pytest; "--long" adds every seed, the soak and memcheck

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
TOOLS := dev
INSTALLER := $(BIN)/python -m pip

DRIVER_CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9][0-9]*\).*/\1/p' | head -n 1)
ifeq ($(filter 12 13,$(CUDA)),)
ifeq ($(origin CUDA),command line)
$(error CUDA must be 12 or 13, not "$(CUDA)")
endif
CUDA := $(if $(filter 12,$(DRIVER_CUDA)),12,13)
endif

# The tests compile device code even with no GPU; the demo then needs only the simulator.
DEV := $(VENV)/installed-cu$(CUDA)-$(TOOLS)
DEMO := $(VENV)/installed-$(if $(DRIVER_CUDA),cu$(CUDA),base)
# Importing numba.cuda needs CUDA's runtime, even with no GPU.
RUNTIME := nvidia-cuda-runtime$(if $(filter 12,$(CUDA)),-cu12)
WHOLE_LIBRARY := $$(find * -name "*-packages" -prune -o -name "*.py" -print | sort)
PART_OF_LIBRARY := $(addsuffix /*.py,asyncio concurrent/futures email http json logging multiprocessing)
DEMO_PATHS := $(if $(DRIVER_CUDA),$(WHOLE_LIBRARY),$(PART_OF_LIBRARY))
comma := ,

# The least cuda-bindings is of CUDA 12. The linters stay out, since they need a newer Rich than gpufs does.
MINIMUM := build/minimum
AT_MINIMUM := CUDA=12 TOOLS=test CONSTRAINTS="--constraint $(MINIMUM)/constraints.txt"

.PHONY: demo dev isal test matrix cards as-ampere long minimum lint clean

demo: $(DEMO)
	@echo "Searching Python's own library for \"race condition\":"
	@cd "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" && \
		"$(abspath $(BIN))/python" "$(CURDIR)/examples/grep.py" --stats -n $(if $(DRIVER_CUDA),,--device sim) \
		"race condition" $(DEMO_PATHS)

dev: $(DEV)

# The tests' oracle for CRCs and parity. Without it, or Debian's libisal2, they skip those comparisons.
isal: $(VENV)/isal

$(VENV)/isal: | $(BIN)/pip
	micromamba create --quiet --yes --prefix "$(abspath $@)" --channel conda-forge isa-l

test: $(DEV)
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(PYTEST_ARGS)

# What is too slow for CI. The parts take turns, even under -j.
matrix:
	$(MAKE) minimum
	$(MAKE) cards VENV=$(MINIMUM) $(AT_MINIMUM)
	$(MAKE) cards VENV=build/cu12 CUDA=12 TOOLS=test
	$(MAKE) cards VENV=build/cu13 CUDA=13 TOOLS=test
	$(MAKE) test PYTEST_ARGS=--sole-writer
	$(MAKE) long

# Compile and link for each architecture that the environment's CUDA supports, or for CARDS="sm_75 sm_120".
cards: $(DEV)
	$(BIN)/python tests/helpers/cards.py $(CARDS)

# The tests, on a later GPU, with the library as an A100 would have it.
as-ampere: export GPUFS_CACHE_DIR := $(CURDIR)/build/as-ampere
as-ampere: $(DEV)
	$(BIN)/python tests/helpers/cards.py --on-this-gpu sm_80
	$(MAKE) test

# Everything, one test at a time: the soak watches the GPU's memory, and faults are held to their deadline.
long: $(DEV)
	$(BIN)/python -m pytest --long $(PYTEST_ARGS)

# The demo and the tests, with each dependency at the least version that setup.cfg allows.
minimum: $(MINIMUM)/constraints.txt
	.ci/install $(MINIMUM) $(AT_MINIMUM)
	$(MAKE) demo VENV=$(MINIMUM) $(AT_MINIMUM)
	$(MAKE) test VENV=$(MINIMUM) $(AT_MINIMUM)

$(MINIMUM)/constraints.txt: setup.cfg
	mkdir -p $(@D)
	sed -n 's/^  *\([a-zA-Z0-9_.-]*\)\(\[.*\]\)*>=\([0-9.]*\).*/\1==\3/p' $< >$@

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

clean:
	rm -rf $(VENV) build dist *.egg-info .mypy_cache .pytest_cache .ruff_cache
	find . -name __pycache__ -type d -prune -exec rm -rf {} +

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "gpufs needs Python 3.11 or later, and $(PYTHON) is not. Try: make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

# A stamp's name lists the extras that were installed. An older pip finds no botocore that suits both moto and s3fs.
$(VENV)/installed-%: setup.cfg | $(BIN)/pip
	$(if $(findstring $(TOOLS),$*),$(INSTALLER) install --quiet "pip>=25.1")
	$(INSTALLER) install --quiet $(CONSTRAINTS) -e $(if $(filter base,$*),. $(RUNTIME),".[$(subst -,$(comma),$*)]")
	@touch $@
