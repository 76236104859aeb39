PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install test reproduce lab export

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	RSA_LESSON_PROFILE=smoke MPLBACKEND=agg TQDM_DISABLE=1 $(BIN)/nbdev-test --n-workers 0
	$(BIN)/pytest

reproduce: install
	$(BIN)/rsa reproduce --out data/results --overwrite

lab: install
	$(BIN)/jupyter lab nbs

# After editing a notebook: tidy it and regenerate its module.
export: install
	$(BIN)/ruff format .
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export
