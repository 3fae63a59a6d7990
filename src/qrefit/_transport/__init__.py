"""Moves messages and buckets: within a process, through shared memory or CUDA IPC, or as bytes over HTTP."""
