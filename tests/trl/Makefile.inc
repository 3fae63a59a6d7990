# TRL's real trainers against real SGLang on the CPU.
TRL_VERSION := 1.21.0
TRL_VENV := .venv-sglang-1.0.1
# In a folder of its own, since verl shares this environment and its imports fail once they find TRL.
TRL_FOLDER := $(TRL_VENV)/share/trl
TRL_PYTEST := PYTHONPATH="$(CURDIR)/$(TRL_FOLDER)" $(TRL_VENV)/bin/python -m pytest tests/trl

.PHONY: test-trl test-trl-sweeps

test-trl: $(TRL_FOLDER)/.installed-$(TRL_VERSION)
	$(TRL_PYTEST) -m "not sweep" $(ARGS)

test-sweeps: test-trl-sweeps
test-trl-sweeps: $(TRL_FOLDER)/.installed-$(TRL_VERSION)
	$(TRL_PYTEST) -m sweep $(ARGS)

$(TRL_FOLDER)/.installed-$(TRL_VERSION): $(TRL_VENV)/.installed
	rm -rf $(TRL_FOLDER)
	$(TRL_VENV)/bin/python -m pip install --quiet --no-deps --target $(TRL_FOLDER) trl==$(TRL_VERSION)
	touch $@
