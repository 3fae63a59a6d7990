"""Quantized SGLang rollouts and matching QAT in an unmodified verl. It is driven by configuration, and exports nothing.

verl imports `_plugin` in every process. `_server` launches SGLang, `_adapter` sends it the weights, and `_qat` prepares
the actor. All that depends on verl's private names is in `_internals`.
"""
