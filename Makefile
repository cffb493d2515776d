PYTHON ?= python3
HARBOR ?= harbor

BIN := .venv/bin
PIP := -m pip install --quiet --disable-pip-version-check
PINS := constraints/dev.txt
FRAMEWORKS := $(patsubst constraints/interop/%.txt,.tools/interop/%/.installed,$(wildcard constraints/interop/*.txt))
TRAINERS := .tools/trainers/verl/.installed .tools/trainers/tinker/.installed

.PHONY: run test test-fast test-agents test-audit test-browser test-cgroups test-containers test-install test-interop test-scale test-trainers lint tools programs-run programs-test
.PHONY: bench bench-audit bench-gateway bench-growth bench-guard bench-humaneval-audit bench-in-pi bench-large-work bench-learning bench-overhead bench-repositories bench-rows bench-sandboxes bench-sizes bench-tasks bench-tau bench-tinker bench-two-turns bench-verifiers bench-viewer

# The tests start gymwright many times, and with no cached bytecode each start would compile it again.
unexport PYTHONDONTWRITEBYTECODE

# glibc would hand each large tensor back to the kernel, and fault it in again at the next step.
KEEP_MEMORY := MALLOC_MMAP_THRESHOLD_=1073741824 MALLOC_TRIM_THRESHOLD_=4294967296

# The audit needs no torch, so it comes before the long installation.
run: programs-run .venv/.core
	@$(BIN)/python -m demo.audit
	@$(MAKE) --no-print-directory --silent .venv/.train
	@$(KEEP_MEMORY) $(BIN)/python -m demo

test: programs-test .venv/.installed .venv-peers/.installed .tools/agents/.installed
	$(BIN)/pytest --numprocesses=3 --dist=loadgroup -m 'not thorough and not agents and not browser and not cgroups and not containers and not install and not interop and not scale and not trainers'

# More workers than cores, since many of these tests wait on timeouts and retries.
test-fast: programs-test .venv/.dev
	$(BIN)/pytest --numprocesses=4 --dist=loadgroup -m fast

test-agents: programs-test .venv/.installed
	$(BIN)/pytest --numprocesses=2 -m agents tests/harness

test-audit: programs-test .venv/.installed
	$(BIN)/pytest --numprocesses=2 -m thorough tests/audit tests/openreward tests/repair tests/tasks/test_guard.py

test-browser: programs-test .venv/.installed
	$(BIN)/pytest --numprocesses=2 -m browser tests/browser tests/viewer

test-cgroups: programs-test .venv/.dev
	scripts/in-own-kernel $(BIN)/pytest -p no:cacheprovider -m cgroups tests/sandbox/test_cgroups.py

test-containers: programs-test .venv/.installed
	$(BIN)/pytest --numprocesses=3 -m containers

test-interop: programs-test .venv/.reasoning-gym $(FRAMEWORKS) .tools/interop/tasksets/.installed .tools/interop/verifiers-early/.installed
	$(BIN)/pytest --numprocesses=2 --dist=loadfile -m interop tests/interop

test-trainers: programs-test $(TRAINERS)
	$(BIN)/pytest --numprocesses=2 -m trainers tests/trainers

test-scale: programs-test .venv/.installed .venv-peers/.installed
	$(BIN)/pytest --numprocesses=3 --dist=loadfile -m scale

test-install: programs-test .venv/.installed
	$(BIN)/pytest --numprocesses=2 --dist=loadfile -m install tests/install tests/repair

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: programs-test .venv/.installed .venv-peers/.installed
	@$(BIN)/python -m benchmarks.speed --harbor $(HARBOR) $(ONLY)

bench-gateway: .venv/.dev
	@$(BIN)/python -m benchmarks.gateway

bench-growth: .venv/.installed
	@$(BIN)/python -m benchmarks.growth

bench-audit: programs-test .venv/.installed .venv-peers/.installed
	@$(BIN)/python -m benchmarks.audit.planted --gradecheck .venv-peers/bin/gradecheck

bench-guard: programs-run .venv/.core
	@$(BIN)/python -m benchmarks.guard $(DATA)

bench-humaneval-audit: programs-run .venv/.core
	@$(BIN)/python -m benchmarks.audit.humaneval $(DATA)

bench-in-pi: programs-run .venv/.installed
	@$(KEEP_MEMORY) $(BIN)/python -m benchmarks.in_pi $(ARGS)

bench-large-work: programs-run .venv/.core
	@$(BIN)/python -m benchmarks.large_work $(ARGS)

bench-learning: .venv/.installed
	@$(KEEP_MEMORY) $(BIN)/python -m benchmarks.learning

bench-two-turns: .venv/.installed
	@$(KEEP_MEMORY) $(BIN)/python -m benchmarks.two_turns

bench-repositories: programs-run .venv/.dev
	@$(BIN)/python -m benchmarks.repositories $(DATA) $(ARGS)

bench-rows: programs-run .venv/.dev
	@$(BIN)/python -m benchmarks.rows '$(DATA)' $(ARGS)

bench-sandboxes: programs-test .venv/.installed
	@$(BIN)/python -m benchmarks.sandboxes --harbor $(HARBOR)

bench-overhead: programs-run .venv/.dev
	@$(BIN)/python -m benchmarks.overhead '$(DATA)' $(ARGS)

bench-sizes: programs-run .venv/.core
	@$(BIN)/python -m benchmarks.sizes $(ARGS)

bench-tasks: programs-test .venv/.installed
	@$(BIN)/python -m benchmarks.tasks $(DATA) $(ARGS)

# SkyRL asks for Python 3.12, for which there may be no CPU build of torch.
bench-tinker: .tools/trainers/tinker/.installed .tools/trainers/skyrl/.installed
	@$(BIN)/python $(PIP:install=--python .tools/trainers/skyrl/bin/python install) --no-deps --ignore-requires-python skyrl==0.5.0
	@.tools/trainers/tinker/bin/python -m benchmarks.tinker.learning .tools/trainers/skyrl/bin/python $(ARGS)

bench-tau: .venv/.core
	@$(BIN)/python -m benchmarks.tau $(DATA)

bench-verifiers: programs-run .venv/.installed
	@$(BIN)/python -m benchmarks.verifiers $(DATA)

bench-viewer: programs-test .venv/.installed
	@$(BIN)/python -m benchmarks.viewer

# What the tests need beside .venv. Each test target installs its own share, but CI installs all while it lints.
tools: programs-test .venv-peers/.installed .tools/agents/.installed $(FRAMEWORKS) .tools/interop/tasksets/.installed .tools/interop/verifiers-early/.installed $(TRAINERS)

# First, so that nobody waits for an installation only to be asked for root.
programs-run programs-test:
	@scripts/system-programs $(@:programs-%=%)

.venv/.core: pyproject.toml $(PINS)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	@echo "Installing gymwright into .venv"
	@$(PYTHON) -m venv .venv
	@$(BIN)/python $(PIP) -c $(PINS) -e .
	@touch $@

# The tests also use three small packages that otherwise come with the train extra.
.venv/.dev: .venv/.core
	@echo "Installing the development tools"
	@$(BIN)/python $(PIP) -c $(PINS) -e '.[dev]' numpy pillow tokenizers
	@touch $@

.venv/.train: .venv/.core
	@echo "Installing torch and TRL"
	@scripts/install-torch $(BIN)/python
	@$(BIN)/python $(PIP) -c $(PINS) -e '.[train]'
	@touch $@

# One after the other, since two runs of pip must not write the same environment at once.
.venv/.installed: .venv/.dev
	@$(MAKE) --no-print-directory --silent .venv/.train
	@touch $@

.venv/.reasoning-gym: .venv/.installed
	@$(BIN)/python $(PIP) -c $(PINS) -e '.[reasoning-gym]'
	@touch $@

# The peers pin versions that would hold ours back. The list is complete, and leaves out TRL's need of torch.
.venv-peers/.installed: constraints/peers.txt
	@echo "Installing the peers into .venv-peers"
	@$(PYTHON) -m venv .venv-peers
	@.venv-peers/bin/python $(PIP) --no-deps -r constraints/peers.txt
	@touch $@

# A plain folder, since it is shown inside a sandbox. Harbor asks for Python 3.12, which its ATIF classes do not need.
.tools/agents/.installed: constraints/agents.txt | .venv/.installed
	@echo "Installing mini-swe-agent into .tools/agents"
	@rm -rf $(@D) && mkdir -p $(@D)
	@$(BIN)/python $(PIP) --no-deps --ignore-requires-python --target $(@D) -r constraints/agents.txt
	@touch $@

# The frameworks conflict with one another, so each has a virtual environment. uv makes one in seconds.
.tools/interop/%/.installed: constraints/interop/%.txt | .venv/.installed
	@echo "Installing $* into $(@D)"
	@python=$(if $(filter nemo,$*),$$(scripts/newer-python),$(BIN)/python) && $(BIN)/uv venv --quiet --clear --python "$$python" $(@D)
	@$(BIN)/uv pip install --quiet --no-deps --python $(@D) -r $<
	@touch $@

# Each trainer has its own pins. They share .venv's torch, which is most of their size.
.tools/trainers/%/.installed: constraints/trainers/%.txt | .venv/.installed
	@echo "Installing $* into $(@D)"
	@$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	@$(BIN)/uv pip install --quiet --no-deps --python $(@D) -r $<
	@cd $(@D)/lib/*/site-packages && ln -s $(addprefix $(CURDIR)/.venv/lib/*/site-packages/,torch torch-* torchgen functorch) . \
	  && echo $(CURDIR)/src > gymwright.pth
	@touch $@

# Verifiers' own tasksets are in its source package, and not in its wheel.
.tools/interop/tasksets/.installed: constraints/interop/verifiers.txt | .venv/.installed
	@rm -rf $(@D) && mkdir -p $(@D)
	@$(BIN)/python -m pip download --quiet --no-deps --no-binary verifiers --dest $(@D) "$$(grep '^verifiers==' $<)"
	@tar -xf $(@D)/verifiers-*.tar.gz -C $(@D) --strip-components=4 --wildcards '*/tests/v1/fixtures/*'
	@touch $@

# A release from before Verifiers rewrote its loop. It goes on PYTHONPATH, and shares verifiers-classic's packages.
.tools/interop/verifiers-early/.installed: | .venv/.installed
	@$(BIN)/uv pip install --quiet --no-deps --python $(BIN)/python --target $(@D) verifiers==0.1.5.post0
	@touch $@
