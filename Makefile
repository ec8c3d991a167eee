PYTHON ?= python3
VENV ?= .venv
DOCS ?= docs
Q ?= What happens to my data if the process is killed during a write?
PIP = $(VENV)/bin/python -m pip install --quiet --constraint constraints.txt

# Passed to the shell as variables, so that any character may appear in them.
override DOCS := $(value DOCS)
override Q := $(value Q)
export DOCS Q

.PHONY: demo test lint benchmark

demo: $(VENV)/installed
	@folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && \
	$(VENV)/bin/hei index --store "$$folder/demo.hei" -- "$$DOCS" && \
	$(VENV)/bin/hei search --store "$$folder/demo.hei" -- "$$Q"

test: $(VENV)/installed
	$(VENV)/bin/pytest --numprocesses auto --dist loadfile

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

benchmark: $(VENV)/installed
	$(PIP) --editable ".[benchmarks]"
	$(VENV)/bin/python -m benchmarks $(VECTORS) $(SUITES) $(if $(DATA),--data $(DATA))

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable ".[dev]"
	touch $@
