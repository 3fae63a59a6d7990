"""Stand-ins for GPU libraries in an engine's environment. FlashInfer's permutations are read from its own wheel."""

import ast
import importlib.machinery
import sys
import types
import zipfile
from pathlib import Path

import torch

FLASHINFER = {
    "utils.py": (
        "srcToDstBlk16RowMap",
        "srcToDstBlk32RowMap",
        "get_shuffle_block_size",
        "get_shuffle_matrix_a_row_indices",
        "get_shuffle_matrix_sf_a_row_indices",
    ),
    "fused_moe/core.py": (
        "_maybe_get_cached_w3_w1_permute_indices",
        "get_w2_permute_indices_with_cache",
        "get_reorder_rows_for_gated_act_gemm_row_indices",
        "reorder_rows_for_gated_act_gemm",
    ),
    "quantization/fp4_quantization.py": ("shuffle_matrix_a", "shuffle_matrix_sf_a"),
}


def provide(package, submodules, names):
    """One module that answers for a package and its submodules."""
    module = types.ModuleType(package)
    vars(module).update(names, __spec__=importlib.machinery.ModuleSpec(package, None), __name__=package)
    sys.modules[package] = module
    for path in submodules:
        sys.modules[f"{package}.{path}"] = module
        setattr(module, path.rpartition(".")[2], module)


def flashinfer_functions(interleave):
    """Importing the package needs CUDA, so its definitions are run one by one. `interleave` is compiled there."""
    (wheel,) = Path(sys.prefix, "share/flashinfer").glob("*.whl")
    names = {"torch": torch, "block_scale_interleave": interleave, "nvfp4_block_scale_interleave": interleave}
    with zipfile.ZipFile(wheel) as archive:
        for file, wanted in FLASHINFER.items():
            body = ast.parse("from __future__ import annotations").body
            for node in ast.parse(archive.read(f"flashinfer/{file}")).body:
                if isinstance(node, ast.FunctionDef) and node.name in wanted:
                    node.decorator_list = []
                    body.append(node)
                elif isinstance(node, ast.Assign) and getattr(node.targets[0], "id", None) in wanted:
                    body.append(node)
            exec(compile(ast.Module(body, []), file, "exec"), names)
    return names
