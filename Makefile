PYTHON ?= python3
BIN := .venv/bin
# Each worker takes a stretch of neighbouring tests, which share their costly fixtures.
PYTEST := $(BIN)/pytest -n 3 --dist worksteal
TORCH := torch==2.13.0
# Old on purpose: generated code needs a protobuf at least as new as its generator.
PROTOC := grpcio-tools==1.68.1
PADDLENLP := --requirement tests/integration/paddle_jobs/paddlenlp.txt --editable .
# For test-gpu: a Python whose torch is built for this machine's accelerators.
GPU_PYTHON ?= $(PYTHON)
COMMIT ?= $(shell git rev-parse HEAD 2>/dev/null || echo 0)

.PHONY: demo test test-quick test-long test-stacks test-gpu lint bench
.PHONY: paddle-launch protos ready bytecode system-packages

demo: .venv/examples-installed
	$(BIN)/python examples/demo.py

# With a share of the long tests, which the commit chooses, and the oldest stack that trains.
test: ready
	$(PYTEST) --long-share=$(COMMIT)
	$(BIN)/python -m tests.stacks torch-2.7 -- -n 2 --dist worksteal

test-quick: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(PYTEST) -q @tests/quick.txt

test-long: ready
	$(PYTEST) --long

test-stacks: .venv/dev-installed
	$(BIN)/python -m tests.stacks $(STACKS)

ready:
	$(MAKE) --no-print-directory --jobs=3 --output-sync system-packages lint bytecode \
		paddle-launch .venv/paddlenlp-installed

# The tests start thousands of interpreters. Some packages hold files that are not meant to compile.
bytecode: .venv/dev-installed
	$(BIN)/python -m compileall -qq -x '/tests?/' elastic .venv/lib || true

# It installs nothing, and needs neither .venv nor a network.
test-gpu:
	$(GPU_PYTHON) -m tests.gpu $(if $(WHEELS),--wheels "$(WHEELS)") $(GPU_FLAGS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/examples-installed system-packages paddle-launch
	$(BIN)/pip install --quiet --editable '.[bench,paddle]'
	$(BIN)/python -m benchmarks $(ONLY)

# What the elastic mode of Paddle's launcher needs, apart from our packages, which it would break.
paddle-launch: .venv/paddle-launch

.venv/paddle-launch: | .venv/dev-installed
	$(BIN)/pip install --quiet --upgrade --no-deps --target $@ \
		etcd3==0.12.0 protobuf==3.20.3 six tenacity

protos: .venv/dev-installed
	test -d .venv/protoc || $(BIN)/pip install --quiet --no-deps --target .venv/protoc $(PROTOC)
	PYTHONPATH=.venv/protoc $(BIN)/python -m grpc_tools.protoc \
		-Iprotos --python_out=. --pyi_out=. protos/elastic/v1/*.proto

system-packages:
	.ci/system-packages

.venv/examples-installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH) --editable '.[examples]'
	touch $@

# PaddleNLP needs old releases of NumPy and others, so its tests have an environment of their own.
.venv/paddlenlp-installed: pyproject.toml tests/integration/paddle_jobs/paddlenlp.txt | .venv/dev-installed
	$(PYTHON) -m venv .venv/paddlenlp
	$(BIN)/uv pip install --quiet --python .venv/paddlenlp/bin/python $(PADDLENLP) \
		|| .venv/paddlenlp/bin/pip install --quiet $(PADDLENLP)
	touch $@

# uv is several times faster, but only pip knows this machine's mirror and its build of torch.
.venv/dev-installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --no-deps $(TORCH) uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python $(TORCH) --editable '.[examples,dev]' \
		|| $(BIN)/pip install --quiet --no-compile $(TORCH) --editable '.[examples,dev]'
	touch .venv/examples-installed $@
