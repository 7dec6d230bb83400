BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo docs test test-installs lint dist

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	python3 -m venv .venv
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/unperturb demo

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q --numprocesses 2 --dist worksteal

# `make test` installs only the wheel. The git install takes the last commit, not the working tree.
test-installs: $(INSTALLED)
	INSTALL_FROM="wheel sdist git" $(BIN)/pytest -q tests/test_packaging.py

dist: $(INSTALLED)
	$(BIN)/python -m build
