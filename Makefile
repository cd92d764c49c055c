# Every target sets up what it needs in .venv.
#   PYTHON=python3.12   the interpreter that makes .venv
#   CUDA=12             the CUDA major version; by default the driver's
#   PYTEST_ARGS="-k x"  more arguments for pytest; "--long" adds every seed, the soak and memcheck

PYTHON ?= python3
BIN := .venv/bin
INSTALLER := $(BIN)/python -m pip

DRIVER_CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9][0-9]*\).*/\1/p' | head -n 1)
ifeq ($(filter 12 13,$(CUDA)),)
ifeq ($(origin CUDA),command line)
$(error CUDA must be 12 or 13, not "$(CUDA)")
endif
CUDA := $(if $(filter 12,$(DRIVER_CUDA)),12,13)
endif

# The tests compile device code even with no GPU; the demo then needs only the simulator.
DEV := .venv/installed-cu$(CUDA)-dev
DEMO := .venv/installed-$(if $(DRIVER_CUDA),cu$(CUDA),base)
WHOLE_LIBRARY := $$(find * -name "*-packages" -prune -o -name "*.py" -print | sort)
PART_OF_LIBRARY := $(addsuffix /*.py,asyncio concurrent/futures email http json logging multiprocessing)
DEMO_PATHS := $(if $(DRIVER_CUDA),$(WHOLE_LIBRARY),$(PART_OF_LIBRARY))
comma := ,

.PHONY: demo dev isal test matrix lint clean

demo: $(DEMO)
	@echo "Searching Python's own library for \"race condition\":"
	@cd "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" && \
		"$(CURDIR)/$(BIN)/python" "$(CURDIR)/examples/grep.py" --stats -n $(if $(DRIVER_CUDA),,--device sim) \
		"race condition" $(DEMO_PATHS)

dev: $(DEV)

# The tests' oracle for CRCs and parity. Without it, or Debian's libisal2, they skip those comparisons.
isal: .venv/isal

.venv/isal: | $(BIN)/pip
	micromamba create --quiet --yes --prefix "$(CURDIR)/$@" --channel conda-forge isa-l

test: $(DEV)
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(PYTEST_ARGS)

# Everything, one test at a time: the soak watches the GPU's memory, and faults are held to their deadline.
matrix: $(DEV)
	$(BIN)/python -m pytest --long $(PYTEST_ARGS)

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

clean:
	rm -rf .venv build dist *.egg-info .mypy_cache .pytest_cache .ruff_cache
	find . -name __pycache__ -type d -prune -exec rm -rf {} +

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "gpufs needs Python 3.11 or later, and $(PYTHON) is not. Try: make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv .venv

# A stamp's name lists the extras that were installed. An older pip finds no botocore that suits both moto and s3fs.
.venv/installed-%: setup.cfg | $(BIN)/pip
	$(if $(findstring dev,$*),$(INSTALLER) install --quiet "pip>=25.1")
	$(INSTALLER) install --quiet -e ".$(if $(filter base,$*),,[$(subst -,$(comma),$*)])"
	@touch $@
