PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
# Without these, page faults on fresh buffers add a constant to every time.
QUIET_MALLOC = MALLOC_MMAP_MAX_=0 MALLOC_ARENA_MAX=1 MALLOC_TRIM_THRESHOLD_=4000000000

.PHONY: demo test lint bench

demo: $(VENV)/.has-roundel
	$(VENV)/bin/roundel train $(ARGS)

test: $(VENV)/.has-dev
	$(VENV)/bin/pytest -q -n auto --maxprocesses 4 $(ARGS)

lint: $(VENV)/.has-dev
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# QPyTorch compiles on import, and looks for ninja on the PATH.
bench: export PATH := $(abspath $(PEERS))/bin:$(PATH)
bench: $(PEERS)/.has-peers
	$(QUIET_MALLOC) $(PEERS)/bin/python -m benchmarks.speed --out build/speed.json
	$(PEERS)/bin/python -m benchmarks.speed --out build/speed-default-allocator.json

$(VENV)/pyvenv.cfg $(PEERS)/pyvenv.cfg:
	$(PYTHON) -m venv $(@D)

$(VENV)/.has-roundel: pyproject.toml | $(VENV)/pyvenv.cfg
	$(VENV)/bin/pip install -q --no-compile -e .
	touch $@

$(VENV)/.has-dev: pyproject.toml | $(VENV)/pyvenv.cfg
	$(VENV)/bin/pip install -q --no-compile -e ".[dev]"
	touch $@ $(VENV)/.has-roundel

$(PEERS)/.has-peers: pyproject.toml benchmarks/peers.txt | $(PEERS)/pyvenv.cfg
	$(PEERS)/bin/pip install -q --no-compile -e . -r benchmarks/peers.txt
	touch $@
