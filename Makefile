BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo docs test test-gpu test-gpu-simulated test-installs test-lowest check-export lint dist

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

# Without a GPU the tests would all be skipped, which must not look like a pass.
test-gpu: $(INSTALLED)
	$(BIN)/python -c "import sys; from unperturb.runtime.devices import choose_device; \
		sys.exit(choose_device(None).type == 'cpu' and 'There is no GPU that torch can use.')"
	$(BIN)/pytest -q tests/test_gpu.py

test-gpu-simulated: $(INSTALLED)
	$(BIN)/pytest -q -p simulated_gpu tests/test_gpu.py

# `make test` installs only the wheel. The git install takes the last commit, not the working tree.
test-installs: $(INSTALLED)
	INSTALL_FROM="wheel sdist git" $(BIN)/pytest -q tests/test_packaging.py

# Every direct dependency at the oldest version that pyproject.toml allows, in an environment outside the checkout.
test-lowest: $(INSTALLED)
	env=$$(mktemp -d) && trap 'rm -rf "$$env"' EXIT && $(BIN)/uv venv --seed --python $(BIN)/python "$$env" && \
	$(BIN)/uv pip install --python "$$env" --resolution lowest-direct -r pyproject.toml --extra dev --editable . && \
	OMP_NUM_THREADS=1 "$$env/bin/pytest" -q --numprocesses 2 --dist worksteal

# It installs OpenVINO, without torch, into a scratch environment.
check-export: $(INSTALLED)
	$(BIN)/python benchmarks/second_runtime.py

dist: $(INSTALLED)
	$(BIN)/python -m build
