PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PYTEST := $(BIN)/pytest -q
JOBS ?= 4
# An idle worker takes tests from a busy one, so that no long test is left to run alone at the end.
PARALLEL := -n $(JOBS) --dist worksteal
# The newest Python for which every dependency has wheels.
NEWEST ?= 3.14
UV := $(BIN)/uv

# The tests start Paddock thousands of times, which must not mean compiling it each time.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test-newest test-oldest picture
.PHONY: test demo lint format interop popular conformance bench soak fuzz test-systemd docs lock clean

# The second run repeats the tests of calls, with every call made to wait once in a task.
test: $(READY)
	$(PYTEST) $(PARALLEL)
	$(PYTEST) $(PARALLEL) --tasks-only tests/daemon/calls tests/daemon/matrix -k "calls or stdio"

test-newest: $(UV) .cache/python-$(NEWEST)
	$(UV) venv -q --clear -p .cache/python-$(NEWEST)/bin/python .cache/venv-newest
	$(UV) pip install -q -p .cache/venv-newest -e '.[dev]'
	.cache/venv-newest/bin/pytest -q $(PARALLEL)

# The direct dependencies are held at their lower bounds, or the tests' own would lift them.
test-oldest: $(UV)
	$(UV) venv -q --clear -p $(BIN)/python .cache/venv-oldest
	$(UV) pip compile -q -p .cache/venv-oldest --resolution lowest-direct --no-deps --extra otel \
		pyproject.toml > .cache/oldest.txt
	$(UV) pip install -q -p .cache/venv-oldest -c .cache/oldest.txt -e '.[dev]'
	.cache/venv-oldest/bin/pytest -q $(PARALLEL)

demo: $(READY)
	$(BIN)/python examples/demo.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

interop: $(READY)
	$(PYTEST) -n 2 tests/outside/interop

popular: $(READY)
	$(PYTEST) -n 2 --dist loadgroup tests/outside/popular

conformance: $(READY)
	$(PYTEST) -n 2 -rP tests/outside/conformance

test-systemd: $(READY)
	$(PYTEST) -s tests/outside/boot

bench: $(READY)
	$(BIN)/python -m benchmarks

soak: $(READY)
	$(BIN)/python -m tests.stress.soak

fuzz: $(READY)
	$(BIN)/pip install -q atheris==3.0.0
	$(BIN)/python -m tests.stress.fuzz

docs: $(READY)
	$(BIN)/python -m tests.manual.pages

# Apart from docs, since its times and sizes differ at each run.
picture: $(READY)
	$(BIN)/python -m tests.daemon.tui.picture

lock: $(UV)
	echo "# Every version that make installs. Refresh with: make lock" > constraints.txt
	$(UV) pip compile -q pyproject.toml --extra dev --universal --python-version 3.11 \
		--no-header --no-annotate >> constraints.txt

clean:
	rm -rf $(VENV) .cache .hypothesis .*_cache build dist

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@

$(UV): | $(READY)
	$(BIN)/pip install -q uv

.cache/python-%:
	micromamba create -qy -p $(CURDIR)/$@ -c conda-forge python=$*

-include systemd/install.mk
