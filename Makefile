PYTHON ?= python3
BIN := .venv/bin
# Old on purpose: generated code needs a protobuf at least as new as its generator.
PROTOC := grpcio-tools==1.68.1

.PHONY: demo test test-long lint bench protos system-packages

demo: .venv/examples-installed
	$(BIN)/python examples/demo.py

test: lint system-packages
	$(BIN)/pytest -n 3

test-long: lint system-packages
	$(BIN)/pytest -n 3 --long

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: system-packages
	$(BIN)/python benchmarks/recovery.py
	$(BIN)/python benchmarks/rendezvous.py
	$(BIN)/python benchmarks/checkpoint.py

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
