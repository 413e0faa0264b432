# Every target sets up its own virtual environment from requirements/. Needs Python 3.11 or newer.
PYTHON ?= python3
# Further arguments for pytest or the benchmarks, as in `make test ARGS='-k fusion'`.
ARGS ?=
VENVS := .venvs
# Comes with the CUDA Toolkit.
SANITIZER ?= compute-sanitizer
# Tests start many processes. Where Python may not write bytecode, each would compile the source.
BYTECODE := -m compileall -q gerund daemon client
DENO := cd client/gerund_client/ui && DENO_NO_UPDATE_CHECK=1 $(abspath $(VENVS))/lint/bin/deno --quiet

.PHONY: help demo test test-models test-gpu bench lint format protos screenshot clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-12s %s\n", $$1, $$2 }' Makefile

demo: $(VENVS)/demo/ready ## Watch a layer of a chat model while it answers, and catch a float16 overflow
	@$(VENVS)/demo/bin/python examples/demo.py

test: $(VENVS)/test/ready ## Run the tests; those of the page need chromium
	@$(VENVS)/test/bin/python $(BYTECODE)
	$(VENVS)/test/bin/python -m pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

test-models: $(VENVS)/models/ready $(VENVS)/optimum/ready ## Export the large models and check them against ONNX Runtime
	@$(VENVS)/models/bin/python $(BYTECODE)
	$(VENVS)/models/bin/python -m benchmarks.models
	$(VENVS)/models/bin/python -m pytest -m models $(ARGS)

test-gpu: $(VENVS)/gpu/ready ## On an NVIDIA GPU: test the cuda device and time it beside PyTorch
	$(VENVS)/gpu/bin/python -m tests.cuda.checks --sanitizer $(SANITIZER) $(ARGS)

bench: $(VENVS)/models/ready $(VENVS)/optimum/ready ## Time Gerund beside ONNX Runtime and OpenVINO
	@$(VENVS)/models/bin/python $(BYTECODE)
	$(VENVS)/models/bin/python -m benchmarks.models
	$(VENVS)/models/bin/python -m benchmarks $(ARGS)

lint: $(VENVS)/lint/ready $(VENVS)/protos/ready ## Check style, types, layers and generated code
	$(VENVS)/lint/bin/ruff check
	$(VENVS)/lint/bin/ruff format --check
	$(VENVS)/lint/bin/mypy
	$(VENVS)/lint/bin/lint-imports
	$(DENO) fmt --check
	$(DENO) lint
	$(DENO) check
	$(VENVS)/protos/bin/python protos/generate.py --check

format: $(VENVS)/lint/ready ## Format the code and apply ruff's fixes
	$(VENVS)/lint/bin/ruff check --fix-only
	$(VENVS)/lint/bin/ruff format
	$(DENO) fmt

protos: $(VENVS)/protos/ready ## Regenerate the protobuf code
	$(VENVS)/protos/bin/python protos/generate.py

screenshot: $(VENVS)/test/ready ## Remake the picture of gectl ui
	$(VENVS)/test/bin/python -m tests.ui.screenshot

clean: ## Remove the virtual environments
	rm -rf $(VENVS)

$(VENVS)/%/ready: requirements/%.txt $(wildcard requirements/*.txt) pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("Gerund needs Python 3.11 or newer; name one, as in: make PYTHON=python3.12")'
	@echo "Setting up $(@D)"
	@$(PYTHON) -m venv $(@D)
	@$(@D)/bin/python -m pip install --quiet --disable-pip-version-check -r $<
	@touch $@
