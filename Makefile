PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q --durations 10

.PHONY: setup run test test-local test-training test-gpu test-install test-all-targets test-cluster test-kubernetes test-slurm \
	test-airflow test-volcengine test-versions test-extras test-current-pulumi lint bench bench-cluster bench-goodput bench-gpu soak docs lock

setup: .venv/.ready

.venv/.ready: pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=...")'
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install --quiet --constraint requirements.lock uv; }
	$(BIN)/uv pip sync --quiet --compile-bytecode --python $(BIN)/python requirements.lock
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --no-build-isolation --editable .
	$(BIN)/python -m compileall -q components trainer policy
	$(BIN)/trainstack install-pulumi
	$(BIN)/trainstack schema >stack.schema.json
	touch $@

# `pulumi stack init` writes a salt into a stack's file, so the example is deployed as a copy that git ignores.
stacks/Pulumi.dev.yaml:
	cp stacks/Pulumi.local.yaml $@

run: setup stacks/Pulumi.dev.yaml
	eval "$$($(BIN)/trainstack env)" && \
	export PULUMI_SKIP_UPDATE_CHECK=true PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION=true && \
	pulumi stack select --create dev && pulumi up --yes --policy-pack policy --policy-pack-config policy/limits.json

MAIN_JOB := tests/local/test_main_job.py
# These take the first GPU without asking whether it is free, so `make test` leaves them out.
ON_A_GPU := tests/node/test_real_gpu.py
THROUGH_PULUMI := tests/contract tests/local tests/policy/test_enforcement.py

test: setup
	$(PYTEST) --numprocesses 3 --dist worksteal $(MAIN_JOB) $(addprefix tests/,node lifecycle fixtures policy unit) \
		--ignore tests/policy/test_enforcement.py --ignore $(ON_A_GPU)

test-local: setup
	$(PYTEST) --numprocesses 3 --dist worksteal $(THROUGH_PULUMI) --ignore $(MAIN_JOB)

test-training: setup
	$(PYTEST) tests/trainer tests/training

# The cases that skip on a machine without a GPU.
test-gpu: setup
	$(PYTEST) -rs $(ON_A_GPU) tests/trainer tests/training -k 'gpu or cuda'

test-install: setup
	$(PYTEST) tests/install tests/upgrade

# The targets, with commas between them, that get only the cases marked `core`. CI names three.
CORE_ONLY ?=
# The targets that leave out the other cases of each contract file that has `core` ones. CI names two.
CORE_CONTRACT ?=
TARGET_TESTS := $(PYTEST) --numprocesses 4 --dist worksteal --core-only=$(CORE_ONLY) --core-contract=$(CORE_CONTRACT) \
	tests/upgrade tests/contract tests/policy/test_enforcement.py tests/cluster tests/install/test_extras.py

test-all-targets: setup
	$(TARGET_TESTS) --targets local -k local
	$(MAKE) test-cluster CORE_ONLY= CORE_CONTRACT=

test-cluster: test-volcengine test-slurm test-airflow test-kubernetes

# Volcengine's stand-in needs no cluster. Its one test of a bucket runs with Kubernetes' tests, which have an S3 server.
test-volcengine: setup
	$(TARGET_TESTS) --targets volcengine -k 'volcengine and not bucket'

PREFETCH := $(BIN)/python -m tests.install.prefetch volcano:highest kubeflow:lowest-direct

test-kubernetes: setup
	$(PREFETCH)
	UV_OFFLINE=1 tests/testbed/kubernetes/run.sh $(TARGET_TESTS) tests/fixtures/test_formats.py::test_a_kubernetes_stack_is_unchanged \
		--targets kubeflow,volcano,volcengine -k 'not volcengine or bucket'

# The long matrix: every extra without the lock, and the current Pulumi.
test-versions: test-extras test-current-pulumi

EXTRAS := $(PYTEST) --numprocesses 2 --all-versions tests/install/test_extras.py

test-extras: setup
	$(EXTRAS) --targets local,volcengine
	$(PREFETCH) volcano:lowest-direct kubeflow:highest
	UV_OFFLINE=1 tests/testbed/kubernetes/run.sh $(EXTRAS) --targets kubeflow,volcano -k 'kubeflow or volcano'

test-current-pulumi: setup
	tests/testbed/kubernetes/run.sh sh -c 'TEST_PULUMI_BIN=$$TEST_CURRENT_PULUMI_BIN exec "$$@"' sh $(PYTEST) --numprocesses 4 \
		--dist worksteal tests/contract tests/policy/test_enforcement.py --targets local,kubeflow,volcano --core-only=kubeflow,volcano

test-slurm: setup
	tests/testbed/slurm/run.sh sh -c '$(TARGET_TESTS) --targets slurm -k slurm -m "not alone" && \
		$(PYTEST) tests/cluster/test_slurm_sites.py --targets slurm -m alone'

test-airflow: setup
	tests/testbed/airflow/run.sh $(TARGET_TESTS) --targets airflow -k airflow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A missed target fails the command, but only after every benchmark has run.
bench: setup
	status=0; for name in preview policies sweeps large_sweeps history usage local_launch overhead collection token_memory checksums training; do \
		$(BIN)/python -m benchmarks.$$name || status=1; done; exit $$status

bench-cluster: setup
	tests/testbed/slurm/run.sh $(BIN)/python -m benchmarks.large_sweeps slurm
	tests/testbed/kubernetes/run.sh $(BIN)/python -m benchmarks.large_sweeps kubeflow
	tests/testbed/kubernetes/run.sh $(BIN)/python -m benchmarks.kubeflow_launch

# This takes about two and a half hours, most of it asleep.
bench-goodput: setup
	status=0; $(BIN)/python -m benchmarks.goodput local || status=1; \
		tests/testbed/slurm/run.sh $(BIN)/python -m benchmarks.goodput slurm || status=1; \
		$(BIN)/python -m benchmarks.healthy || status=1; exit $$status

bench-gpu: setup
	$(BIN)/python -m benchmarks.gpu

soak: setup
	$(BIN)/python -m benchmarks.soak local --seed 1
	tests/testbed/slurm/run.sh $(BIN)/python -m benchmarks.soak slurm --seed 2
	tests/testbed/kubernetes/run.sh $(BIN)/python -m benchmarks.soak kubeflow --seed 3

docs: setup
	$(BIN)/python -m docs.generate

lock:
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras --group dev --no-header --no-annotate \
		pyproject.toml --output-file requirements.lock
