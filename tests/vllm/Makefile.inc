# Real vLLM on the CPU, in an environment of its own.
.PHONY: test-vllm test-vllm-sweeps test-vllm-0.24 test-verl-vllm

test-vllm: .venv-vllm/.installed
	.venv-vllm/bin/python -m pytest tests/vllm -m "not sweep"

test-sweeps: test-vllm-sweeps test-vllm-0.24
test-vllm-sweeps: .venv-vllm/.installed
	.venv-vllm/bin/python -m pytest tests/vllm -m sweep

# The release that verl pins, ahead of the other on the path. Its replies name no versions, and it has no reload modes.
OLD_VLLM = .venv-vllm/share/vllm-0.24.0
OLD_VLLM_TESTS = test_targets or test_the_contract or test_refits_equal_cold_loads and not own_reloads or block_fp8 or load_time
test-vllm-0.24: .venv-vllm/.installed
	test -d $(OLD_VLLM) || .venv-vllm/bin/python -m pip install --quiet --no-compile --no-deps --target $(OLD_VLLM) vllm==0.24.0
	PYTHONPATH=$(OLD_VLLM) .venv-vllm/bin/python -m pytest tests/vllm -k "$(OLD_VLLM_TESTS)"

test-verl-vllm: .venv-verl-vllm/.installed
	.venv-verl-vllm/bin/python -m pytest tests/vllm/test_verl.py

# verl's wheel ships its own tests as a top-level package, which would hide ours.
.venv-verl-vllm/.installed: pyproject.toml tests/vllm/env/setup.sh $(wildcard tests/vllm/env/*.txt)
	tests/vllm/env/setup.sh .venv-verl-vllm
	.venv-verl-vllm/bin/python -m pip install --quiet --no-compile --no-warn-conflicts -r tests/vllm/env/verl.txt
	.venv-verl-vllm/bin/python -m pip install --quiet --no-compile --no-deps -r tests/vllm/env/no-deps-verl.txt
	rm -rf .venv-verl-vllm/lib/*/site-packages/tests
	touch $@

.venv-vllm/.installed: pyproject.toml tests/vllm/env/setup.sh $(wildcard tests/vllm/env/*.txt)
	tests/vllm/env/setup.sh .venv-vllm
	touch $@
