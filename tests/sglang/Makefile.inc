# Real SGLang on the CPU, each version in an environment of its own.
SGLANG_VERSIONS := 1.0.1 0.5.12
# These are run before a release, and after a change to the plugin's internals.
SGLANG_BETWEEN := 0.5.23 0.5.19 0.5.15
SGLANG_TESTS := $(addprefix test-sglang-,$(SGLANG_VERSIONS) $(SGLANG_BETWEEN))

.PHONY: test-sglang test-sglang-between $(SGLANG_TESTS)
.PRECIOUS: .venv-sglang-%/.installed

test-sglang: $(addprefix test-sglang-,$(SGLANG_VERSIONS))

test-sglang-between: $(addprefix test-sglang-,$(SGLANG_BETWEEN))

$(SGLANG_TESTS): test-sglang-%: .venv-sglang-%/.installed
	.venv-sglang-$*/bin/python -m pytest tests/sglang -m "not sweep"

.venv-sglang-%/.installed: pyproject.toml tests/sglang/env/setup.sh $(wildcard tests/sglang/env/*.txt)
	tests/sglang/env/setup.sh $* .venv-sglang-$*
	touch $@
