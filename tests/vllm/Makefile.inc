# Real vLLM on the CPU, in an environment of its own.
.PHONY: test-vllm test-vllm-sweeps

test-vllm: .venv-vllm/.installed
	.venv-vllm/bin/python -m pytest tests/vllm -m "not sweep"

test-sweeps: test-vllm-sweeps
test-vllm-sweeps: .venv-vllm/.installed
	.venv-vllm/bin/python -m pytest tests/vllm -m sweep

.venv-vllm/.installed: pyproject.toml tests/vllm/env/setup.sh $(wildcard tests/vllm/env/*.txt)
	tests/vllm/env/setup.sh .venv-vllm
	touch $@
