PYTHON ?= python3
CORA_DIR ?= $(wildcard ../shared/data/cora)
LAUNCH_FLAGS ?=
export CORA_DIR LAUNCH_FLAGS

BIN := .venv/bin
PYTEST := $(BIN)/pytest
LOCK := requirements-dev.txt
CORE_ENGINE_TESTS := $(patsubst %,tests/engine/test_%.py,engines toolkit run signals sweeps running_job sessions prepare suspension container_keys project_files endings)

.PHONY: help smoke test pytest coverage test-engines test-gpu bench soak lint cpu-image lock system-packages

help: ## list these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 14

smoke: .venv/.installed ## train a GCN through `launch`; takes CORA_DIR and LAUNCH_FLAGS
	@docker version >/dev/null 2>&1 || scripts/install-system-packages
	@scripts/with-engine $(BIN)/python scripts/smoke.py

# The image builds on one core while the tests that do not need it run on the rest. Those that do wait for it.
test: system-packages ## lint, then every test that needs no GPU, on a private engine (as root)
	scripts/with-engine --private sh -c 'scripts/build-cpu-image & $(MAKE) pytest; code=$$?; wait; exit $$code'

pytest: lint
	scripts/install-test-tools >/dev/null
	$(BIN)/python -m compileall -qq launcher
	nice $(PYTEST) -n 4 --dist loadgroup --no-loadscope-reorder

# The tests' other users write their measurements too, so the folder is open to all.
# Only the simulation is traced with greenlets: that mode can hang a process in which a thread ends.
coverage: export COVERAGE_FILE := $(CURDIR)/.bench/coverage/data
coverage: export SCHEDULES ?= 200
coverage: .venv/.installed ## `make test` with the branch coverage of launcher, subprocesses included (as root)
	rm -rf .bench/coverage && install -d -m 1777 .bench/coverage
	$(MAKE) test PYTEST='$(BIN)/coverage run -m pytest --ignore tests/simulation'
	$(BIN)/coverage run --parallel-mode --concurrency thread,greenlet -m pytest tests/simulation
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

test-engines: system-packages .venv/.installed ## the core of the engine tests on a current Docker and on Podman (as root)
	for engine in docker-current podman; do \
		BENCH_ENGINE=$$engine BENCH_DIR=$${BENCH_DIR:-/var/tmp/pyg-launch-bench}-$$engine CI=true \
			scripts/with-engine --private $(PYTEST) -n 4 --dist loadgroup -m "not cpu_image" $(CORE_ENGINE_TESTS) || exit; \
	done

test-gpu: .venv/.installed ## the checks that need a real GPU
	$(BIN)/pytest tests/gpu

bench: system-packages .bench/venv/.installed ## measure beside the peers (as root); BENCH_FLAGS takes rows and --quick
	scripts/install-system-packages task-spooler
	$(BIN)/python -m compileall -qq launcher .venv/lib .bench/venv/lib
	scripts/with-engine --private $(BIN)/python -m benchmarks $(BENCH_FLAGS)

soak: system-packages .venv/.installed ## 1,000 jobs under kills, reboots and hangs (as root); SOAK_FLAGS takes --jobs and --seed
	$(BIN)/python -m compileall -qq launcher .venv/lib
	$(BIN)/python -m benchmarks.soak $(SOAK_FLAGS)

lint: .venv/.installed ## ruff, mypy and the import contract
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

cpu-image: ## build the image pyg-launch-cpu, if docker/cpu changed
	scripts/with-engine scripts/build-cpu-image

lock: .venv/.installed ## lock the development tools anew; LOCK_FLAGS=--upgrade takes newer ones
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile pyproject.toml --group dev --universal --python-version 3.10 --quiet \
		--no-annotate --custom-compile-command 'make lock' --output-file $(LOCK) $(LOCK_FLAGS)

system-packages:
	scripts/install-system-packages

.venv/.installed: $(LOCK) pyproject.toml
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || scripts/install-system-packages python3-venv
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement $(LOCK) --editable .
	@touch $@

.bench/venv/.installed: .venv/.installed
	test -x $(@D)/bin/pip || $(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet 'pip>=25.1'
	$(@D)/bin/pip install --quiet --group bench
	@touch $@
