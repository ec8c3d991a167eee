# A version or an interpreter. By default it is the one in .python-version.
PYTHON ?=
VENV ?= .venv
DOCS ?= docs
Q ?= What happens to my data if the process is killed during a write?
TESTS ?=

OWN_UV := .uv/bin/uv
UV := $(shell uv --version >/dev/null 2>&1 && echo uv || echo $(OWN_UV))
CREATE = $(UV) venv --quiet --allow-existing "$(abspath $(VENV))"
# As a requirement, the project is built again only after a change, so later runs need no network.
INSTALL = echo "-e .[$1]" | $(UV) pip install --python $(VENV) --constraints constraints.txt -r -
# By default uv makes hard links, and NLTK, which LlamaIndex's splitter uses, refuses to read those.
export UV_LINK_MODE ?= copy

# Passed to the shell as variables, so that any character may appear in them.
override DOCS := $(value DOCS)
override Q := $(value Q)
export DOCS Q

# uv installs no bytecode, so without a cache of it every process would compile its imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint benchmark constraints dev python

demo: python
	$(call INSTALL,index)
	@folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && \
	$(VENV)/bin/hei index --store "$$folder/demo.hei" -- "$$DOCS" && \
	$(VENV)/bin/hei search --store "$$folder/demo.hei" -- "$$Q"

test: dev
	$(VENV)/bin/pytest --numprocesses auto --dist loadfile $(TESTS)

lint: dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

benchmark: python
	$(call INSTALL,benchmarks)
	UV=$(UV) $(VENV)/bin/python -m benchmarks $(VECTORS) $(SUITES) \
		$(if $(DATA),--data $(DATA)) $(if $(SETS),--sets $(SETS))

constraints: $(filter $(OWN_UV),$(UV))
	$(UV) pip compile pyproject.toml --quiet --universal --all-extras --upgrade --no-annotate \
		--custom-compile-command "make constraints" --output-file constraints.txt

dev: python
	$(call INSTALL,dev)

# Where pyenv lacks the version in .python-version, none of its commands run in this folder. So the
# two rules below look for any other Python from the root.
python: $(filter $(OWN_UV),$(UV))
ifdef PYTHON
	@$(CREATE) --python "$(PYTHON)"
else
	@$(CREATE) 2>/dev/null || $(CREATE) --directory / --python ">=3.14"
endif
	@$(VENV)/bin/python --version

$(OWN_UV):
	cd / && python3 -m venv --clear "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet "uv>=0.14"
