"""Quantized rollouts and matching QAT in an unmodified verl. It is driven by configuration, and exports nothing.

verl imports `_plugin` in every process. `_on_sglang` and `_on_vllm` launch the servers, and `_actor` prepares the
training engine. `_updater` sends its weights: for the rollout adapter (`_roles`) where the two share GPUs, and for
`_checkpoint_engine` where they do not. All that depends on verl's private names is in `_internals`.
"""
