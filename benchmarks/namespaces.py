"""Several hosts on one Linux machine: network namespaces on a bridge, with rate-limited links. It needs root.

Each host also has its own name, boot id and /dev/shm, so that no library finds a way around the network.
"""

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
import tempfile
import traceback
import uuid
from dataclasses import dataclass
from pathlib import Path

_NEW_MOUNTS, _NEW_NAME, _NEW_NETWORK = 0x20000, 0x4000000, 0x40000000
_PATIENCE = 600


class Unavailable(Exception):
    """This machine, or this user, cannot make hosts."""


def _run(command):
    done = subprocess.run(command.split(), capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"`{command}` failed: {done.stderr.strip()}")
    return done.stdout


@dataclass(frozen=True)
class Host:
    name: str
    address: str
    namespace: str
    folder: Path

    def ip(self, arguments):
        return _run(f"ip -n {self.namespace} {arguments}")

    def counters(self):
        """The bytes that its link has received and sent, headers included."""
        totals = json.loads(self.ip("-s -j link show eth0"))[0]["stats64"]
        return totals["rx"]["bytes"], totals["tx"]["bytes"]

    def enter(self):
        """Moves this process, which must have one thread, to the host."""
        libc = ctypes.CDLL(None, use_errno=True)
        with open(f"/var/run/netns/{self.namespace}") as file:
            if libc.setns(file.fileno(), _NEW_NETWORK) or libc.unshare(_NEW_MOUNTS | _NEW_NAME):
                raise OSError(ctypes.get_errno(), f"{self.name} cannot be entered")
        socket.sethostname(self.name)
        _run("mount --make-rprivate /")
        _run("mount -t sysfs sysfs /sys")  # UCX lists the interfaces from there.
        _run(f"mount --bind {self.folder.parent}/hosts /etc/hosts")
        _run(f"mount --bind {self.folder}/boot_id /proc/sys/kernel/random/boot_id")
        _run(f"mount --bind {self.folder}/shm /dev/shm")
        os.environ.update(GLOO_SOCKET_IFNAME="eth0", SGLANG_HOST_IP=self.address, UCX_TLS="tcp")

    @contextlib.contextmanager
    def _rules(self, *rules):
        with contextlib.ExitStack() as undo:
            for rule in reversed(rules):  # A new rule comes before the others.
                self.ip(f"rule add {rule}")
                undo.callback(self.ip, f"rule del {rule}")
            yield

    def ignoring(self, other, port):
        """As behind a firewall: `other`'s connections get no answer, and this host reaches only `port` there."""
        to = f"to {other.address} ipproto tcp"
        return self._rules(f"{to} dport {port} lookup main", f"{to} blackhole")

    def without_route(self, other, port):
        """This host's connections to `other` fail at once. It still answers on its own `port`."""
        to = f"to {other.address} ipproto tcp"
        return self._rules(f"{to} sport {port} lookup main", f"{to} unreachable")


@contextlib.contextmanager
def network(names, mbit):
    """Yields a `Host` for each name. Each link carries `mbit` Mbit/s in each direction."""
    with contextlib.ExitStack() as undo:
        switch, hosts = f"qrefit-{uuid.uuid4().hex[:8]}", []

        def add(namespace):
            _run(f"ip netns add {namespace}")
            undo.callback(_run, f"ip netns del {namespace}")

        try:
            root = Path(undo.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
            add(switch)
            _run(f"ip -n {switch} link add name switch up type bridge")
            for number, name in enumerate(names, 1):
                host, port = Host(name, f"10.77.0.{number}", f"{switch}-{name}", root / name), f"port{number}"
                add(host.namespace)
                host.ip(f"link add name eth0 type veth peer name {port} netns {switch}")
                host.ip(f"address add {host.address}/24 dev eth0")
                host.ip("link set dev eth0 up")
                host.ip("link set dev lo up")
                _run(f"ip -n {switch} link set dev {port} master switch up")
                for namespace, device in ((host.namespace, "eth0"), (switch, port)):
                    _run(f"tc -n {namespace} qdisc add dev {device} root tbf rate {mbit}mbit burst 256k latency 50ms")
                (host.folder / "shm").mkdir(parents=True)
                (host.folder / "boot_id").write_text(f"{uuid.uuid4()}\n")
                hosts.append(host)
        except OSError as error:
            raise Unavailable(f"Hosts need Linux, root and iproute2. {error}") from None
        lines = [f"{each.address} {each.name}\n::ffff:{each.address} {each.name}\n" for each in hosts]
        (root / "hosts").write_text("".join(["127.0.0.1 localhost\n::ffff:127.0.0.1 localhost\n", *lines]))
        yield hosts


def _obey(host, pipe, make, arguments):
    os.setsid()
    try:
        host.enter()
        target = make(*arguments)
        while True:
            method, arguments = pipe.recv()
            pipe.send((None, getattr(target, method)(*arguments)))
    except EOFError:
        os.killpg(0, signal.SIGKILL)
    except Exception:
        pipe.send((traceback.format_exc(), None))


class Process:
    """Keeps the object `make(*arguments)` on a host, in a process group that ends with the `with` block."""

    def __init__(self, context, host, make, *arguments):
        self.host, (self._pipe, theirs) = host, context.Pipe()
        self.process = context.Process(target=_obey, args=(host, theirs, make, arguments))
        self.process.start()
        theirs.close()

    def start(self, method, *arguments):
        self._pipe.send((method, arguments))

    def result(self):
        if not self._pipe.poll(_PATIENCE):
            raise TimeoutError(f"{self.host.name} has not answered for {_PATIENCE} s.")
        error, value = self._pipe.recv()
        if error:
            raise RuntimeError(f"On {self.host.name}: {error}")
        return value

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()  # It may not have its own group yet.
        self.process.join()
        self._pipe.close()


def call(processes, method, *arguments):
    """Calls a method in all at once, and returns their results."""
    for process in processes:
        process.start(method, *arguments)
    return [process.result() for process in processes]
