# Each target makes .venv on first use. PYTHON=/path/to/python names an existing environment instead.
PYTHON ?= .venv/bin/python
SETUP := $(if $(filter .venv/bin/python,$(PYTHON)),.venv/installed)

.PHONY: test sweep lint

# The tests start many Pythons, and each would otherwise compile the package again.
unexport PYTHONDONTWRITEBYTECODE

# There is a process for each core, so threads within one would only wait for each other.
test: $(SETUP)
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -n auto --maxprocesses 16 --dist worksteal $(ARGS)

sweep: $(SETUP)
	$(PYTHON) -m perf.sweep $(ARGS)

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

.venv/installed: pyproject.toml
	python3 -m venv .venv
	.venv/bin/python -m pip install --editable '.[test,lint]'
	touch $@
