# Each target does its own set-up, in .venv.
PYTHON ?= python3
VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
# The release that the tests are run with. It is pinned only where no GPU has a say in the choice.
CPU_TORCH := torch==2.13.0

.PHONY: demo test test-quick lint test-unit test-pretrained test-wheel test-floors test-sweeps

demo: $(VENV)/.installed
	"$(BIN)/qrefit" demo $(ARGS)

# The installs share a build folder, so they go one by one, and the wheel is built last. The suites run two at a time,
# each on one thread.
test: $(VENV)/.installed-test .venv-sglang-1.0.1/.installed .venv-sglang-0.5.12/.installed .venv-vllm/.installed
	OMP_NUM_THREADS=1 $(MAKE) --jobs=2 --output-sync \
		lint test-sglang-1.0.1 test-verl-vllm test-unit test-pretrained test-sglang-0.5.12 test-vllm test-trl test-wheel

lint: $(VENV)/.installed-test
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-cache

QUICK := formats recipe dialects manifest weights sender receiver export test_released.py test_compat.py test_docs.py \
	link/test_connect.py link/test_faults.py engines/test_sglang_launch.py engines/embedded/test_contract.py

test-quick: $(VENV)/.installed-test
	"$(BIN)/python" -m pytest -q -m "not pretrained and not sweep" $(addprefix tests/,$(QUICK)) \
		--ignore tests/manifest/test_families.py $(ARGS)

test-unit: $(VENV)/.installed-test
	"$(BIN)/python" -m pytest -m "not pretrained and not sweep" $(ARGS)

# In a process of their own, since the allocator keeps the gigabytes that they free.
test-pretrained: $(VENV)/.installed-test
	"$(BIN)/python" -m pytest -m "pretrained and not sweep" $(ARGS)

# Too long for every change. Run them before a release, and after a change to a guard, the check or a deadline.
test-sweeps: test-floors $(VENV)/.installed-test .venv-sglang-1.0.1/.installed .venv-sglang-0.5.12/.installed
	"$(BIN)/python" -m pytest -m sweep $(ARGS)
	"$(BIN)/python" -m tests.families
	.venv-sglang-1.0.1/bin/python -m pytest tests/sglang -m sweep $(ARGS)
	.venv-sglang-0.5.12/bin/python -m pytest tests/sglang -m sweep $(ARGS)

# The quick tests, and those of QAT and the commands, with the oldest release of each dependency but PyTorch.
FLOORS = $(shell sed -n '/^dependencies/,/^]/s/^ *"\(.*\)>=\(.*\)",/\1==\2/p' pyproject.toml | grep -v '^torch=')
# These need newer peers or families. Nor does torch.compile work with the oldest transformers and typing-extensions.
NOT_AT_FLOORS := formats/test_torchao.py export/test_outside_readers.py manifest/test_families.py
NEEDS_NEWER := compile or inductor or narrower or deepseek_v32 or deepseek_v4 or source_for_another or one_line

test-floors: .venv-floors/.installed
	.venv-floors/bin/python -m pytest -q -m "not pretrained and not sweep" $(addprefix tests/,$(QUICK) qat cli) \
		$(addprefix --ignore tests/,$(NOT_AT_FLOORS)) -k "not ($(NEEDS_NEWER))" $(ARGS)

.venv-floors/.installed: pyproject.toml
	test -x .venv-floors/bin/python || $(PYTHON) -m venv .venv-floors
	.venv-floors/bin/python -m pip install --quiet --no-compile $(CPU_TORCH) $(FLOORS) llvmlite==0.44.0 \
		hypothesis peft pytest triton --editable .
	touch $@

# Builds a wheel, installs it outside the checkout, and runs the demo from there.
test-wheel: $(VENV)/.installed-test
	set -e; folder=$$(mktemp -d); trap 'rm -rf "$$folder"' EXIT; \
	"$(BIN)/python" -m build --outdir "$$folder" . > "$$folder/log" 2>&1 || { cat "$$folder/log"; exit 1; }; \
	cd "$$folder"; \
	"$(BIN)/python" -m pip install --quiet --no-deps --target site qrefit-*.whl; \
	export PYTHONPATH="$$folder/site"; \
	"$(BIN)/python" -c 'import os, qrefit; assert os.path.samefile(qrefit.__path__[0], "site/qrefit")'; \
	test -f site/qrefit/py.typed; \
	"$(BIN)/python" site/bin/qrefit demo --steps 1

$(VENV)/.installed: pyproject.toml
	test -x "$(BIN)/python" || $(PYTHON) -m venv $(VENV)
	nvidia-smi > /dev/null 2>&1 || "$(BIN)/python" -m pip install --quiet $(CPU_TORCH)
	"$(BIN)/python" -m pip install --quiet --editable ".[cpu]"
	touch $@

$(VENV)/.installed-test: $(VENV)/.installed
	"$(BIN)/python" -m pip install --quiet --editable ".[test]"
	touch $@

include tests/sglang/Makefile.inc
include tests/vllm/Makefile.inc
include tests/trl/Makefile.inc
