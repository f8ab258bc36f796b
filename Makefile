.PHONY: run test test-fast test-containers lint protos vsix figures gpu-check gpu-bundle

run:  ## Start the whole stack. Flags go in ARGS, as in: make run ARGS="--decode 2"
	@scripts/setup run
	@exec .venv/bin/foretype up $(ARGS)

test:
	@scripts/setup test
	.venv/bin/pytest -n 2 --dist loadfile --no-loadscope-reorder -m "not containers" $(ARGS)

test-fast:  ## Under a minute, with no torch, model or Redis.
	@scripts/setup test-fast
	.venv/bin/pytest tests/fast $(ARGS)

test-containers:  ## Build the images, and test them under Compose.
	@scripts/setup test
	.venv/bin/pytest -m containers $(ARGS)

lint:
	@scripts/setup test
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	scripts/generate-protos --check

protos:
	@scripts/setup test
	scripts/generate-protos

vsix:  ## The extension for VS Code.
	python3 scripts/build_vsix.py dist/foretype.vsix

figures:  ## Measure every published figure, and write the tables. docs/performance.md has the arguments.
	@scripts/setup test
	PYTHONPATH=scripts .venv/bin/python -m figures $(ARGS)

gpu-check:  ## Needs no network once `make test` or `scripts/setup test` has run.
	@scripts/setup test
	PYTHONPATH=scripts .venv/bin/python -m gpu_check $(ARGS)

gpu-bundle:  ## Pack gpu-check into gpu-bundle/, for a GPU machine with no network.
	@scripts/setup test
	PYTHONPATH=scripts .venv/bin/python -m gpu_check.bundle $(ARGS)
