"""A trainer's side of a sync, written from docs/wire.md alone. It does not import qrefit.

Each round carries one layer, and every share gets the same parcel. All sources live in this process.
"""

import contextlib
import datetime
import json
import os
import secrets
import socket
import struct
import threading
import urllib.request

import numpy as np
import torch
import torch.distributed as dist
import xxhash
import zstandard
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

LEASE = 20
KEYS = np.array([xxhash.xxh3_64_intdigest(struct.pack("<I", i)) | 1 for i in range(1024)], np.uint64)
MX_ELEMENTS = {"mxfp8": torch.float8_e4m3fn, "mxfp4": torch.float4_e2m1fn_x2}
MX_RULES = {"round_up": "RCEIL", "floor": "FLOOR", "even": "EVEN"}


class Refused(Exception):
    """The engine's `error`."""


def frame(message, payload):
    text = json.dumps(message).encode()
    body = text + b" " * (-(28 + len(text)) % 64) + payload
    header = struct.pack("<4sIIQQ", b"QRFT", 1, len(body) - len(payload), len(payload), xxhash.xxh3_64_intdigest(body))
    return header + body


def quantize(matrix, format, rule, amax):
    """One member's parts. `amax` is that of the member's whole group, which only NVFP4 needs."""
    if format is None:
        return [matrix]
    if format in MX_ELEMENTS:
        scale, data = to_mx(matrix, MX_ELEMENTS[format], 32, ScaleCalculationMode[MX_RULES[rule]])
        return [data, scale]
    if format == "nvfp4":
        global_scale = (amax / (448 * 6)).clamp(min=2.0**-116)
        scale, data = nvfp4_quantize(matrix, 16, global_scale)
        return [data, scale, global_scale, torch.tensor(0.0)]
    assert (format, rule) == ("fp8", "amax")
    rows, columns = matrix.shape
    padded = torch.nn.functional.pad(matrix.float(), (0, -columns % 128, 0, -rows % 128))
    blocks = padded.view(len(padded) // 128, 128, -1, 128)
    scale = (blocks.abs().amax((1, 3), keepdim=True) / 448).clamp(min=2.0**-126)
    return [(blocks / scale).view_as(padded)[:rows, :columns].clamp(-448, 448).to(torch.float8_e4m3fn), scale]


def digest(parcel):
    sums = parcel
    for _ in range(2):
        words = np.frombuffer(sums, "<u4").astype(np.uint64)
        sums = (np.pad(words, (0, -len(words) % 1024)).reshape(-1, 1024) * KEYS).sum(1).astype("<u8").tobytes()
    return xxhash.xxh3_128_hexdigest(sums, seed=len(parcel))


def delta(old, new):
    steps = np.frombuffer(new, np.uint8) - np.frombuffer(old, np.uint8)
    changed = np.flatnonzero(steps)
    gaps = np.diff(changed, prepend=-1) - 1
    short, long = np.minimum(gaps, 65535), gaps[gaps >= 65535]
    streams = [(short & 255).astype("u1"), (short >> 8).astype("u1"), long.astype("<u4"), steps[changed]]
    frames = [zstandard.compress(stream.tobytes()) for stream in streams]
    body = struct.pack("<6I", len(changed), len(long), *map(len, frames)) + b"".join(frames)
    return struct.pack("<Q", xxhash.xxh3_64_intdigest(body)) + body


class Giver:
    """One source's end of its lanes: a Unix socket, and a thread for each rank that connects."""

    def __init__(self, await_parcel):
        self._await_parcel, self._connections = await_parcel, []
        self.address = {"secret": secrets.token_hex(16), "near": ["\0client-" + secrets.token_hex(8)], "far": []}
        self._listener = socket.create_server(self.address["near"][0], family=socket.AF_UNIX)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        for each in (self._listener, *self._connections):
            with contextlib.suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._connections.append(self._listener.accept()[0])
                threading.Thread(target=self._serve, args=self._connections[-1:], daemon=True).start()

    def _serve(self, connection):
        def say(message, descriptors=()):
            socket.send_fds(connection, [json.dumps(message).encode() + b"\n"], descriptors)

        with contextlib.suppress(OSError, StopIteration), connection, connection.makefile() as lines:
            messages = map(json.loads, lines)
            if not secrets.compare_digest(next(messages)["secret"], self.address["secret"]):
                return
            say({"gpu": None, "nccl": None, "nccl_host": None, "nixl": False})
            if "error" in (choice := next(messages)):
                return
            give = {"shm": shm_mover, "gloo": gloo_mover}[choice["kind"]](say)
            probe = os.urandom(64)
            give({"probe": probe.hex()}, probe)
            for message in messages:
                if "request" not in message:  # `dropped`, or an `error` before the rank disconnects.
                    continue
                while (parcel := self._await_parcel(message["request"], LEASE / 4)) == "late":
                    say({"alive": True})
                if parcel == "ended":
                    say({"refused": "That attempt has ended."})
                else:
                    give(*parcel)


def shm_mover(say):
    """Each parcel has a memory of its own, which the rank is told to let go of when no round can need it."""
    given = 0

    def give(note, data):
        nonlocal given
        if not data:
            say({"note": note, "size": 0, "closed": []})
            return
        with open(os.memfd_create("parcel"), "wb") as memory:
            memory.write(data)
            memory.flush()
            header = {"note": note, "size": len(data), "memory": given, "offset": 0}
            closed = [given - 3] if given >= 3 else []
            say({**header, "open": {"size": len(data), "handle": None}, "closed": closed}, [memory.fileno()])
        given += 1

    return give


def gloo_mover(say):
    timeout, token = datetime.timedelta(seconds=LEASE), secrets.token_hex(8)
    listener = socket.create_server(("127.0.0.1", 0))  # Left to itself, a TCPStore listens on every address.
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, None, True, timeout, False, master_listen_fd=listener.detach())
    say({"port": port, "token": token})
    options = dist.ProcessGroupGloo._Options()
    options._devices, options._timeout = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")], timeout
    group = dist.ProcessGroupGloo(dist.PrefixStore(token, store), 0, 2, options)

    def give(note, data):
        say({"note": note, "size": len(data)})
        step = min(max(len(data) // 131072 * 4096, 2**22 // 32), 2**22)
        for number, start in enumerate(range(0, len(data), step)):
            group.send([torch.frombuffer(bytearray(data[start : start + step]), dtype=torch.uint8)], 1, number).wait()

    return give


class Client:
    """`kind` is a kind of lane, or None for HTTP. The sources split each entry along dimension `axis` of its box."""

    def __init__(self, url, kind=None, sources=1, axis=1):
        self._url, self._kind, self._sources, self._axis = url, kind, range(sources), axis
        self._token, self._attempt, self._shares = secrets.token_hex(16), None, []
        self._parcels, self._changed = {}, threading.Condition()
        self._image_name, self._image = None, {}
        self._givers = [Giver(self._await_parcel) for _ in self._sources] if kind else []
        self.hello, self.replies = self.ask("hello"), {}

    def close(self):
        self.ask("detach", token=self._token)
        for giver in self._givers:
            giver.close()

    def ask(self, op, payload=b"", **fields):
        request = urllib.request.Request(self._url + "/qrefit", frame({"op": op, **fields}, payload))
        request.add_header("Content-Type", "application/octet-stream")
        with urllib.request.urlopen(request, timeout=3 * LEASE) as response:
            reply = json.load(response)
        if "error" in reply and op not in ("abort", "heartbeat"):
            raise Refused(reply["error"])
        return reply

    def sync(self, weights, staged=False, verify=False, abort_after=None):
        """Returns the reply to `commit`, or to an `abort` after that many rounds. `replies` has the others, by op."""
        image = self._pack(weights)
        with self._begin(verify=verify, **({"image": "host"} if staged else {})) as begun:
            if not begun["attached"]:
                self._open()
            base = self._image if staged and begun["base"] and begun["base"] == self._image_name else {}
            parcels = {key: self._parcel(*image[key], staged, base.get(key)) for key in image}
            with self._changed:
                self._parcels = parcels
                self._changed.notify_all()
            for number in range(len(image) // len(self._sources)):
                if number == abort_after:
                    return self._step("abort")
                for source in self._sources:
                    self._upload(source, number)
                self._step("round", number=number)
            name = secrets.token_hex(16)
            reply = self._step("commit", version=begun["next_version"], **({"image": name} if staged else {}))
            if staged:
                self._image_name, self._image = name, image
            return reply

    def _step(self, op, payload=b"", **fields):
        reply = self.ask(op, payload, attempt=self._attempt, **fields)
        self.replies.setdefault(op, []).append(reply)
        return reply

    @contextlib.contextmanager
    def _begin(self, **fields):
        attempt, over = secrets.token_hex(16), threading.Event()
        self._attempt, self.replies = attempt, {}

        def beat():
            while not over.wait(LEASE / 4):
                self.ask("heartbeat", attempt=attempt)

        threading.Thread(target=beat, daemon=True).start()
        fields |= {"token": self._token, "digest": self.hello["ranks"][0]["digest"], "shares": True}
        try:
            yield self._step("begin", rollback="auto", in_flight="drain", lease=LEASE, **fields)
        finally:
            over.set()
            with self._changed:
                self._attempt, self._parcels = None, {}
                self._changed.notify_all()

    def _open(self):
        self._shares = list(self._step("shares")["needs"])
        sources = [{"shares": self._shares} for _ in self._sources]
        for source, giver in zip(sources, self._givers, strict=False):
            source["address"] = giver.address
        way = {"kinds": [self._kind]} if self._kind else {"kinds": [], "uploads": True}
        for rank in self._step("open", sources=sources, fresh=True, **way)["ranks"]:
            if rank["failed"]:
                self._step("abort")
                raise Refused(rank["failed"])

    def _upload(self, source, number):
        if self._kind is None:
            note, data = self._parcels[source, number]
            for share in self._shares:
                self._step("put", data, source=source, share=share, number=number, note=note)

    def _await_parcel(self, request, seconds):
        key = request["source"], request["number"]
        with self._changed:
            if not self._changed.wait_for(lambda: request["attempt"] != self._attempt or key in self._parcels, seconds):
                return "late"
            return self._parcels[key] if request["attempt"] == self._attempt else "ended"

    @staticmethod
    def _parcel(runs, data, staged, old):
        if not staged or not runs:
            return {"runs": runs}, data
        note = {"runs": runs, "digest": digest(data)}
        if old and old[0] == runs and len(changes := delta(old[1], data)) < len(data):
            return {**note, "delta": True}, changes
        return note, data

    def _pack(self, weights):
        """The runs and bytes of each parcel, by source and round."""
        manifest, entries, amax = self.hello["manifest"], [], {}
        for number, (name, layer, group, kind) in enumerate(manifest["entries"]):
            shape, dtype, count, _, format, rule, frozen = manifest["kinds"][kind][:7]
            if not frozen:
                members = torch.stack([weights[name.format(i)] for i in range(count)]).to(getattr(torch, dtype))
                own, group = members.reshape(count, -1).abs().amax(1).float(), group or name
                amax[group] = torch.maximum(own, amax.get(group, own))
                entries.append((number, layer, group, format, rule, members.view(count, *shape)))
        rounds = {layer: i for i, layer in enumerate(dict.fromkeys(entry[1] for entry in entries))}
        image = {(source, number): ([], b"") for source in self._sources for number in rounds.values()}
        for number, layer, group, format, rule, members in entries:
            for source, box in enumerate(self._boxes(members.shape)):
                cut = members[tuple(slice(*span) for span in box)]
                parts = [quantize(m.contiguous(), format, rule, amax[group][i]) for i, m in enumerate(cut, box[0][0])]
                runs, data = image[source, rounds[layer]]
                runs.append([number, box, len(data)])
                for part in zip(*parts, strict=True):
                    data += b"".join(each.reshape(-1).view(torch.uint8).numpy().tobytes() for each in part)
                    data += bytes(-len(data) % 256)
                image[source, rounds[layer]] = runs, data
        return image

    def _boxes(self, shape):
        """At most one for each source. Members may be cut anywhere, and 128 is an edge of every format's blocks."""
        axis = min(self._axis, len(shape) - 1)
        edge = 128 if axis else 1
        step = -(-shape[axis] // (edge * len(self._sources))) * edge
        for start in range(0, shape[axis], step):
            yield [[start, min(start + step, size)] if i == axis else [0, size] for i, size in enumerate(shape)]
