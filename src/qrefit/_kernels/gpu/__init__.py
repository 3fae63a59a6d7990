"""Triton kernels. `launch` is the host's side; the other modules run on the device."""
