# Real vLLM on the CPU, in an environment of its own.
.PHONY: test-vllm

test-vllm: .venv-vllm/.installed
	.venv-vllm/bin/python -m pytest tests/vllm

.venv-vllm/.installed: pyproject.toml tests/vllm/env/setup.sh $(wildcard tests/vllm/env/*.txt)
	tests/vllm/env/setup.sh .venv-vllm
	touch $@
