PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
DEVICE ?= tpu
NEWEST ?= .venv-newest
NEWEST_PYTHON ?= python3.12
# Without these, page faults on fresh buffers add a constant to every time.
QUIET_MALLOC = MALLOC_MMAP_MAX_=0 MALLOC_ARENA_MAX=1 MALLOC_TRIM_THRESHOLD_=4000000000

# uv is much faster, but ignores pip's folders of wheels, where a CPU build of torch may lie.
UV := $(shell command -v uv)
UV_INSTALL = $(UV) pip install -q --python $(@D) $(addprefix --find-links=,$(PIP_FIND_LINKS))
INSTALL = $(if $(UV),$(UV_INSTALL),$(@D)/bin/pip install -q --no-compile)
PYTEST = pytest -q -n auto --maxprocesses 4 --dist worksteal
# Whole runs of the commands, and the comparisons with torch.
END_TO_END = $(addprefix tests/,bridge cli export llm train)

.PHONY: demo dev test test-end-to-end test-newest lint api bench bench-compilers check-compilers device-check

demo: $(VENV)/.has-roundel
	$(VENV)/bin/roundel train $(ARGS)

dev: $(VENV)/.has-dev

# Tests start many Python processes, and each would compile torch and JAX anew.
test test-end-to-end: export PYTHONDONTWRITEBYTECODE :=
test: dev
	$(VENV)/bin/$(PYTEST) $(addprefix --ignore=,$(END_TO_END)) $(ARGS)

test-end-to-end: dev
	$(VENV)/bin/$(PYTEST) $(END_TO_END) $(ARGS)

test-newest: $(NEWEST)/.has-newest
	$(NEWEST)/bin/$(PYTEST) $(ARGS)

api: dev
	$(VENV)/bin/python -m tests.api

lint: dev
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# QPyTorch compiles on import, and looks for ninja on the PATH.
bench: export PATH := $(abspath $(PEERS))/bin:$(PATH)
# On a GPU, JAX has to leave memory for torch.
bench: export XLA_PYTHON_CLIENT_PREALLOCATE := false
bench: $(PEERS)/.has-peers
	$(if $(JAX),$(PEERS)/bin/pip install -q --no-compile "$(JAX)")
	rm -f build/speed.json build/speed-default.json
	$(QUIET_MALLOC) $(PEERS)/bin/python -m benchmarks.speed --out build/speed.json
	$(PEERS)/bin/python -m benchmarks.speed --out build/speed-default.json --only quantizers --only steps
	$(PEERS)/bin/python -m benchmarks.speed_page build/speed.json build/speed-default.json

# A missed target fails the check below, but belongs in the table.
bench-compilers: dev
	mkdir -p build && rm -f build/tpu.json build/cuda.json
	-benchmarks/deviceless tpu $(VENV)/bin/python -m benchmarks.compilers --out build/tpu.json
	-benchmarks/deviceless cuda $(VENV)/bin/python -m benchmarks.compilers --out build/cuda.json
	$(VENV)/bin/python -m benchmarks.compilers_page build/tpu.json build/cuda.json

check-compilers: dev
	benchmarks/deviceless $(DEVICE) $(VENV)/bin/python -m benchmarks.compilers --quick

# With the packages that PYTHON already has: it installs nothing.
device-check:
	PYTHONPATH=src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m benchmarks.device_check $(ARGS)

$(VENV)/pyvenv.cfg $(PEERS)/pyvenv.cfg:
	$(PYTHON) -m venv $(@D)

$(VENV)/.has-roundel: pyproject.toml | $(VENV)/pyvenv.cfg
	$(INSTALL) -e .
	touch $@

$(VENV)/.has-dev: pyproject.toml | $(VENV)/pyvenv.cfg
	$(INSTALL) -e ".[dev]"
	touch $@ $(VENV)/.has-roundel

# No file of this name is made, so that each run upgrades.
$(NEWEST)/.has-newest: | $(NEWEST)/pyvenv.cfg
	$(INSTALL) --upgrade -e ".[test]"

$(NEWEST)/pyvenv.cfg:
	$(NEWEST_PYTHON) -m venv $(@D)

$(PEERS)/.has-peers: pyproject.toml benchmarks/peers.txt | $(PEERS)/pyvenv.cfg
	$(PEERS)/bin/pip install -q --no-compile -e ".[llm]" -r benchmarks/peers.txt
	touch $@
