"""Ports for servers that bind them only once they have started."""

import contextlib
import random
import socket


def free_port():
    """One below those that the system hands out, which the server's own libraries would meanwhile take for theirs."""
    while True:
        port = random.SystemRandom().randrange(10000, 32000)
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
