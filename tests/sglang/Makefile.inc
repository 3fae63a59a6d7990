# Real SGLang on the CPU, each version in an environment of its own.
SGLANG_VERSIONS := 1.0.1 0.5.12
SGLANG_TESTS := $(addprefix test-sglang-,$(SGLANG_VERSIONS))

.PHONY: test-sglang $(SGLANG_TESTS)
.PRECIOUS: .venv-sglang-%/.installed

test-sglang: $(SGLANG_TESTS)

$(SGLANG_TESTS): test-sglang-%: .venv-sglang-%/.installed
	.venv-sglang-$*/bin/python -m pytest tests/sglang -m "not sweep"

.venv-sglang-%/.installed: pyproject.toml tests/sglang/env/setup.sh $(wildcard tests/sglang/env/*.txt)
	tests/sglang/env/setup.sh $* .venv-sglang-$*
	touch $@
