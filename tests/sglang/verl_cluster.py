"""What each process of a real verl job on a CPU loads first, through VERL_USE_EXTERNAL_MODULES.

It keeps Ray on this host, and has every update compared with verl's own gathered weights.
"""

import importlib
import json
import os
import socket

import ray._common.usage.usage_lib
import ray._private.accelerators.tpu
import ray._private.node
import ray._private.worker
import torch.distributed as dist

import qrefit
from qrefit.integrations.verl._imports import watch
from tests.sglang import verl_job

assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray runs only in a network namespace of its own."
# Even with usage statistics and the dashboard off, these three would ask the clouds' metadata services.
ray._private.node.Node.start_api_server = lambda *_, **__: None
ray._private.accelerators.tpu._get_tpu_metadata = lambda *_, **__: None
ray._common.usage.usage_lib.get_cloud_from_metadata_requests = lambda: "unknown"


def one_backend(start):
    """verl names a backend for the host and one for the device, which is the host too."""
    return lambda backend=None, *args, **kwargs: start(backend and "gloo", *args, **kwargs)


def audit_updates(module):
    update = module.Updater.update

    async def audited(updater, weights, step, adapter=None):
        await update(updater, weights, step, adapter)
        whole = {name: tensor.clone() for name, tensor in weights.actor.gathered()[0]}
        for url, key in updater._addresses:
            with qrefit.connect(url, api_key=key) as link, open(os.environ["QREFIT_TEST_AUDIT"], "a") as file:
                seen = {"step": step, "url": url, "version": link.version, "differing": link.verify(whole)}
                print(json.dumps(seen), file=file)

    module.Updater.update = audited


def fork_vllm(_):
    """Within Ray, vLLM would start each of its processes anew, without what the tests' platform has changed."""
    importlib.import_module("vllm.utils.system_utils").is_in_ray_actor = lambda: False


def keep_cpu_engine(_):
    os.environ["SGLANG_USE_CPU_ENGINE"] = "1"  # verl deletes it once it has imported SGLang.


ray._private.worker.global_worker.original_visible_accelerator_ids.clear()  # vLLM imports Ray with the GPUs hidden.
verl_job.use_cpu()
dist.init_process_group = one_backend(dist.init_process_group)
after = {"_updater": audit_updates, "_on_sglang": keep_cpu_engine, "_on_vllm": fork_vllm}
watch({}, {f"qrefit.integrations.verl.{name}": step for name, step in after.items()})
