"""These tests need real TRL and real SGLang. `make test-trl` installs both and runs them."""

import importlib.metadata

import pytest

# Not find_spec: where tests/ is on the path, this very folder passes for a package named trl.
if not all(any(importlib.metadata.distributions(name=name)) for name in ("trl", "sglang")):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """The checkpoint of a tiny MoE, with a tokenizer and a chat template."""
    from tests.trl import jobs

    return jobs.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def server(folder, tmp_path_factory):
    """One SGLang server with MXFP4 experts for all tests. Each run begins by refitting it."""
    from tests.sglang import servers
    from tests.trl import tutorial

    command, root = servers.qrefit_serve(*tutorial.serve_arguments(folder)), tmp_path_factory.mktemp("server")
    # Settings of the server's own must not reach a rollout.
    preferred = '{"top_k": 2, "presence_penalty": 2.0, "ignore_eos": true}'
    flags = {"preferred_sampling_params": preferred, "max_running_requests": 32, "random_seed": 0}
    with servers.running(command, root, **flags) as server:
        yield server.wait()


@pytest.fixture(params=["sglang", "embedded"])
def engine(request, folder):
    import qrefit

    if request.param == "sglang":
        return request.getfixturevalue("server").url
    return qrefit.EmbeddedEngine(folder, qrefit.Recipe(moe="mxfp4", activations=False))  # As SGLang on a CPU.
