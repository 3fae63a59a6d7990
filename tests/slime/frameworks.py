"""Modules with the names that the adapters use of slime or miles, for tests that have no checkout.

test_checkouts.py holds the adapters to the real ones.
"""

import importlib
import json
import sys
from argparse import Namespace
from pathlib import Path
from types import ModuleType, SimpleNamespace

ACTOR = "backends.megatron_utils.actor"
_ARGUMENTS = {
    "colocate": False,
    "custom_megatron_init_path": None,
    "fp16": False,
    "keep_old_actor": False,
    "kl_coef": 0.0,
    "megatron_config_path": None,
    "megatron_to_hf_mode": "raw",
    "offload_train": False,
    "pause_generation_mode": "retract",
    "prefill_num_servers": None,
    "rollout_external": False,
    "rollout_num_gpus": 2,
    "rollout_num_gpus_per_engine": 1,
    "sglang_config": None,
    "train_env_vars": {},
    "use_kl_loss": False,
    "use_opd": False,
}


def plant(patch, name, module, **names):
    path = f"{name}.{module}" if module else name
    patch.setitem(sys.modules, path, ModuleType(path))
    vars(sys.modules[path]).update(names)
    return sys.modules[path]


def _for_role(args, path, role):
    """Here the file is a JSON object, with the overrides of each role."""
    return Namespace(**vars(args) | json.loads(Path(path).read_text()).get(role, {}))


def launch(patch, folder, name, flags, actor=None, **arguments):
    """Runs the command on a script that only parses, and returns the arguments that the script got."""
    args = Namespace(**_ARGUMENTS | arguments)
    plant(patch, name, "utils.arguments", parse_args=lambda: args, parse_megatron_role_args=_for_role)
    stock = dict.fromkeys(("UpdateWeightFromTensor", "UpdateWeightFromDistributed", "forward_only", "train"))
    plant(patch, name, ACTOR, **stock if actor is None else actor)
    script = folder / "train.py"
    script.write_text(f"import sys\nfrom {name}.utils.arguments import parse_args\nparse_args().argv = sys.argv[1:]")
    patch.setattr(sys, "argv", [])
    patch.setattr(sys, "path", list(sys.path))
    ours, _, theirs = flags.partition("SCRIPT")
    importlib.import_module(f"qrefit.integrations.{name}").main([*ours.split(), str(script), *theirs.split()])
    return args


def handle(url):
    """An engine's Ray actor, where `ray.get` returns its argument."""
    answers = {"get_url": lambda: url, "get_topology_info": lambda: {"url": url}}
    return SimpleNamespace(**{method: SimpleNamespace(remote=answer) for method, answer in answers.items()})
