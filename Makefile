# Needs make and Python 3.11 or later; `test-all` also needs a Python 3.12 or later.
PYTHON ?= python3
# Passed on to `refshard conform` or pytest, as in: make conform ARGS='--profile smoke'
ARGS ?=

# The tests start many interpreters, each of which would otherwise compile every module again.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -p no:benchmark -n 2 --dist loadfile
ENVIRONMENTS := jax-0.6.2 jax-0.12.1 tensorflow-2.21 tensorflow torch torch-2.16

NEWER_PYTHONS := $(PYTHON) python3.12 python3.13 python3.14 \
	$(wildcard $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/3.1[2-9]*/bin/python)
PYTHON_312 ?= $(shell for python in $(NEWER_PYTHONS); do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null \
	&& echo $$python && break; done)

.PHONY: conform test lint docs faults survey stages records bench environments test-all clean

conform: .venv/installed
	$(BIN)/refshard conform $(ARGS)

test: .venv/installed
	$(PYTEST) -m 'not environments and not slow' $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

faults: .venv/installed
	$(BIN)/python -m tools.faults $(ARGS)

# `check` on correct programs, and on defects inside larger ones, in three releases of JAX and torch.
survey: .venv/installed $(foreach name,jax-0.6.2 jax-0.12.1 torch,.venvs/$(name)/installed)
	status=0; for each in jax:.venv jax:.venvs/jax-0.6.2 jax:.venvs/jax-0.12.1 torch:.venvs/torch; do \
		$(BIN)/python tests/programs/survey.py --backend $${each%:*} --python $${each#*:} $(ARGS) \
		|| status=1; \
	done; exit $$status

docs: .venv/installed
	$(BIN)/python -m tools.reference

# The guilty stage of each known failure, as in: make stages ARGS='--write --missing'
stages: .venv/installed environments
	$(BIN)/python -m tools.stages $(ARGS)

# One environment at a time, as in: make records RECORDED=torch ARGS=--resume
# Each run's `quick` report goes to build/reports.
RECORDED ?= words dev processes $(ENVIRONMENTS) shardy
records: .venv/installed environments
	$(BIN)/python -m tools.records $(ARGS) $(RECORDED)

bench: .venv/installed
	$(BIN)/pytest -q benchmarks $(ARGS)

environments: $(ENVIRONMENTS:%=.venvs/%/installed) .venvs/lowest/installed

# Each framework gets `smoke` and the regression cases.
test-all: .venv/installed environments
	$(PYTEST) -m 'environments or slow' $(ARGS)
	set -e; for name in $(ENVIRONMENTS) shardy:jax-0.12.1; do \
		flags="--backend $${name%%[-:]*} --python .venvs/$${name#*:}/bin/python"; \
		$(BIN)/refshard conform $$flags --profile smoke; \
		$(BIN)/refshard conform $$flags --select regression; \
	done

clean:
	rm -rf .venv .venvs

.venv/installed: pyproject.toml constraints/dev.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo 'refshard needs Python 3.11 or later: make PYTHON=python3.12'; exit 2; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints/dev.txt --editable '.[jax,dev]'
	touch $@

# These hold nothing of ours: a framework, as a user's would, or our lowest dependencies.
VENV_PYTHON = $(PYTHON)
.venvs/jax-0.12.1/installed: VENV_PYTHON = $(or $(PYTHON_312), \
	$(error JAX 0.12.1 needs Python 3.12 or later: make PYTHON_312=PATH))
.venvs/jax-0.6.2/installed .venvs/jax-0.12.1/installed: PIP_FLAGS = --no-deps
.venvs/torch-2.16/installed: PIP_FLAGS = --no-deps --no-cache-dir
.venvs/%/installed: constraints/%.txt
	$(VENV_PYTHON) -m venv .venvs/$*
	PIP_CONSTRAINT=$< .venvs/$*/bin/pip install --quiet --no-compile $(PIP_FLAGS) --requirement $<
	touch $@
