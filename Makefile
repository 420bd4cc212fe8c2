PYTHON ?= python3
BIN := .venv/bin
# Old on purpose: generated code needs a protobuf at least as new as its generator.
PROTOC := grpcio-tools==1.68.1
# For test-gpu: a Python whose torch is built for this machine's accelerators.
GPU_PYTHON ?= $(PYTHON)

.PHONY: demo test test-long test-gpu lint bench protos system-packages

demo: .venv/examples-installed
	$(BIN)/python examples/demo.py

test: lint system-packages
	$(BIN)/pytest -n 3

test-long: lint system-packages
	$(BIN)/pytest -n 3 --long

# Apart from .venv's packages, where torch may be a CPU build. It sees GPU_PYTHON's instead.
test-gpu:
	$(GPU_PYTHON) tests/collectives/accelerators.py
	$(GPU_PYTHON) -m venv --clear .venv/gpu
	$(GPU_PYTHON) -c 'import os, torch; print(os.path.dirname(torch.__path__[0]))' \
		> "$$(echo .venv/gpu/lib/python*/site-packages)/torch.pth"
	.venv/gpu/bin/pip install --quiet --editable . 'pytest>=9' pytest-timeout trustme
	.venv/gpu/bin/python -m pytest tests/collectives/test_conformance.py -k gpu-

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: system-packages
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python benchmarks/recovery.py
	$(BIN)/python benchmarks/rendezvous.py
	$(BIN)/python benchmarks/checkpoint.py
	$(BIN)/python benchmarks/collectives.py

protos: .venv/dev-installed
	test -d .venv/protoc || $(BIN)/pip install --quiet --no-deps --target .venv/protoc $(PROTOC)
	PYTHONPATH=.venv/protoc $(BIN)/python -m grpc_tools.protoc \
		-Iprotos --python_out=. --pyi_out=. protos/elastic/v1/*.proto

system-packages: .venv/examples-installed
	.ci/system-packages

.venv/examples-installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 --editable '.[examples]'
	touch $@

.venv/dev-installed: .venv/examples-installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
