"""All that depends on vLLM's private names.

In every process of any engine: `plugin`. In the one that takes the requests: `hooks`, `clients` and `command_line`. In
each worker: `loader`, `derived`, `kernels` and `worker`.
"""
