PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-coverage test-cluster test-watch faults lint bench bench-tables bench-handover test-gpu test-install
.PHONY: docs test-manual test-versions bench-gpu bench-scale bench-cluster bench-fine-tuning

# Each stamp records that one set of extras is installed for the current pyproject.toml.
.venv/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

demo: .venv/.examples
	$(BIN)/milepost train examples/digits.yaml --model-dir runs/demo
	$(BIN)/milepost status runs/demo

# Containers often turn the bytecode cache off. Then each process that a test starts would compile Milepost again.
test: export PYTHONDONTWRITEBYTECODE :=
test: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not slow and not cluster and not trainers and not faults and not manual'

test-slow: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m slow

test-coverage: .venv/.dev
	$(BIN)/pytest -m slow --capture no tests/evaluate/test_coverage.py

# Needs root for the network namespaces, iproute2, and SeaweedFS's `weed` on PATH or in MILEPOST_WEED.
test-cluster: .venv/.dev .venv/.ray
	$(BIN)/pytest -m cluster

# Other people's trainers. TensorFlow and Paddle each get an environment of their own.
test-watch: .venv/.dev .venv/tensorflow/.ready
	$(BIN)/python -m pip install --quiet lightning accelerate
	test -x .venv/paddle/bin/python || $(PYTHON) -m venv .venv/paddle
	.venv/paddle/bin/python -m pip install --quiet paddlepaddle setuptools
	MILEPOST_TENSORFLOW=.venv/tensorflow/bin/python MILEPOST_PADDLE=.venv/paddle/bin/python $(BIN)/pytest -m trainers

# Linux only. MILEPOST_FAULTS_SIZE scales it, and MILEPOST_FAULTS_SEED chooses other faults.
faults: .venv/.dev
	$(BIN)/pytest tests/faults

test-manual: .venv/.dev
	$(BIN)/pytest --numprocesses 2 -m manual

docs: .venv/.dev
	rm -rf build/manual && mkdir -p build/manual && cp -R README.md LICENSE docs examples build/manual
	$(BIN)/zensical build --clean --strict

lint: .venv/.dev docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# `make bench TENSORFLOW=` leaves Estimator out, and `make bench BENCH=--quick` runs each benchmark small.
TENSORFLOW ?= .venv/tensorflow/bin/python
bench: .venv/.bench $(if $(filter .venv/%,$(TENSORFLOW)),.venv/tensorflow/.ready)
	for name in step evaluation; do $(BIN)/python benchmarks/$$name.py --tensorflow '$(TENSORFLOW)' $(BENCH) || exit 1; done
	for name in own_loop save backlog recipes scores start proof sweep; do $(BIN)/python benchmarks/$$name.py $(BENCH) || exit 1; done

bench-gpu: .venv/.bench
	for name in step save; do $(BIN)/python benchmarks/$$name.py --device cuda $(BENCH) || exit 1; done

# Needs MILEPOST_DATA, and takes about 20 minutes on two cores.
bench-fine-tuning: .venv/.bench
	$(BIN)/python benchmarks/fine_tuning.py $(BENCH)

bench-scale: .venv/.dev
	for name in scale report intervals; do $(BIN)/python benchmarks/$$name.py || exit 1; done

bench-cluster: .venv/.dev
	$(BIN)/python benchmarks/cluster.py $(BENCH)

# TensorFlow 2.15, the last with Estimator, needs Python 3.11 and an older NumPy than Milepost's environment has.
.venv/tensorflow/.ready: | .venv/.dev
	test -x .venv/tensorflow/bin/python || $(PYTHON) -m venv .venv/tensorflow
	.venv/tensorflow/bin/python -m pip install --quiet 'tensorflow-cpu==2.15.*' pandas
	touch $@

bench-tables: .venv/.dev .venv/tensorflow/.ready
	$(BIN)/python benchmarks/tables.py --tensorflow .venv/tensorflow/bin/python $(BENCH)

# Trains the examples that it does not find in runs/, and takes about a quarter of an hour on two cores.
bench-handover: .venv/.dev
	$(BIN)/python benchmarks/handover.py

test-gpu: .venv/.dev
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("error: torch sees no CUDA device")'
	$(BIN)/pytest -m gpu

# Needs micromamba. Each of its three environments takes about 6 GB.
test-versions:
	for name in oldest export newest; do bash tests/versions.sh $$name --numprocesses 2 || exit 1; done

test-install: .venv/.dev
	bash tests/install.sh
