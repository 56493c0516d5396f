# `make demo` and `make test` set up everything they need in .venv.
PYTHON ?= python3
BIN := .venv/bin
CPU_TORCH ?= https://download.pytorch.org/whl/cpu

.PHONY: demo test lint test-lowest test-newest test-windows test-arm

demo: .venv/installed
	$(BIN)/convolva demo

# Two processes of one thread take two thirds of the time of one with two. Tests of the kernels choose their own threads.
test: .venv/installed-test
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# The same tests on other Pythons and other systems. Each is built once, in a folder of its own under PORTS.
# `make test-arm TESTS=tests/engine` runs others.
PORTS ?= $(HOME)/.cache/convolva-ports
SAMPLE := tests/kernels tests/host tests/cli/test_every_command.py

test-lowest test-newest: TESTS = tests
test-windows: TESTS = $(SAMPLE) tests/cli/test_files_in_use.py tests/nets/test_telemetry.py
test-arm: TESTS = $(SAMPLE)

test-lowest test-newest test-windows test-arm: test-%:
	ports/$*.sh "$(PORTS)/$*"
	PYTHONPATH="$(CURDIR)/src" "$(PORTS)/$*/bin/python" -m pytest -q -p no:cacheprovider $(TESTS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# On Linux, PyPI's PyTorch brings gigabytes of CUDA. Without an NVIDIA driver, try PyTorch's own build for CPUs first.
# If that index is out of reach, the next line takes PyPI's.
.venv/installed: pyproject.toml | $(BIN)/pip
	if [ "$$(uname)" = Linux ] && ! command -v nvidia-smi >/dev/null; then \
		$(BIN)/pip install --quiet --no-deps --retries 1 --timeout 15 --index-url $(CPU_TORCH) torch torchvision || true; fi
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[test,heic,video,sleap]'
	touch $@ .venv/installed
