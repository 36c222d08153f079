# `make demo` and `make test` need only Python 3.11 or later. They work in a virtual environment, .venv.

PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test lint benchmarks

demo: .venv/with-device
	$(BIN)/treeletcl demo -o demo.png

test: .venv/with-test
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(PYTEST_ARGS)

lint: .venv/with-test .venv/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmarks: .venv/with-test .venv/with-benchmarks
	$(BIN)/python -m benchmarks

.venv/with-core: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

# Intel's CPU runtime is a large download, so it comes only where no OpenCL device works.
.venv/with-device: .venv/with-core
	env -u PYOPENCL_CTX $(BIN)/treeletcl devices >/dev/null 2>&1 || $(PIP) --editable '.[cpu]'
	touch $@

.venv/with-%: .venv/with-device
	$(PIP) --editable '.[$*]'
	touch $@
