"""Small models, and ways to put a daemon in a known state."""

import os
import signal
import socket
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
import trio

from gerund.compiler import compile_model
from gerund.errors import GerundError
from gerund.format import write_gem
from gerund.wire.link import Link
from gerund.wire.messages import hello, result_of
from gerund.wire.tensors import pack
from tests.daemon.harness import PATIENCE, wait_until

GRAPHS = {
    "double": "(float[N] x) => (float[N] y) { y = Add(x, x) }",
    "square": "(float[N] x) => (float[N] y) { y = Mul(x, x) }",
    "mixed": """(float[N] x, int64[N] n) => (float[N] y, int64[N] m, float total) {
        y = Add(x, x)  m = Neg(n)  total = ReduceSum<keepdims = 0>(x) }""",
    "history": """(float[N] past, float[1] x) => (float[M] present, float total) {
        present = Concat<axis = 0>(past, x)  total = ReduceSum<keepdims = 0>(present) }""",
    # Rows are independent. An id past 3 is an error, and id 0 divides by zero.
    "lookup": """(int64[B, L] ids) => (float[B, L] y) <float[4] table = {0, 1, 2, 4}> {
        found = Gather(table, ids)  y = Reciprocal(found) }""",
    "offset": """(float[B, 1] x, float[B, 1] b) => (float[B, 1] y) <float[2, 1] b = {10, 20}> {
        y = Add(x, b) }""",
    "across_rows": "(float[B, 2] x) => (float[B, 2] y) { y = Softmax<axis = 0>(x) }",
    "count": """(int64 n, float[1] x) => (float[1] y) {
        y = Loop<body = pass (int64 i, bool c, float[1] s) => (bool d, float[1] t) {
            d = Identity(c)  one = Constant<value = float[1] {1}>()  t = Add(s, one) }>(n, "", x)
        }""",
    "fill": "(int64[1] n) => (float[M] y) { y = ConstantOfShape(n) }",
}


def write_model(folder, name):
    text = f'<ir_version: 9, opset_import: ["" : 18]> {name} {GRAPHS[name]}'
    path = folder / f"{name}.gem"
    write_gem(compile_model(onnx.parser.parse_model(text)), path)
    return path


def x_of(*values):
    return {"x": np.array(values, np.float32)}


@contextmanager
def fails(code, match=None):
    with pytest.raises(GerundError, match=match) as caught:
        yield
    assert caught.value.code == code, caught.value


def process_state(pid):
    """The kernel's letter for it, or None once it has ended."""
    try:
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state in "ZX" else state


def children(pid):
    found = set()
    for task in Path(f"/proc/{pid}/task").iterdir():
        # The thread may have ended since the listing.
        with suppress(FileNotFoundError, ProcessLookupError):
            found.update(map(int, (task / "children").read_text().split()))
    return found


def peak_bytes(pid):
    """The most memory that the process has had resident."""
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


@contextmanager
def paused(pid):
    """A stopped worker holds its request for exactly as long as the test needs."""
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: process_state(pid) == "T")
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


@contextmanager
def limited(daemon, **limits):
    """Adds these to the [limits] of a running daemon's settings, for a while."""

    def in_force():
        with daemon.client() as client:
            return client.status()["limits"]

    def reload(text, wanted):
        daemon.config.write_text(text)
        os.kill(daemon.pid, signal.SIGHUP)
        wait_until(lambda: in_force() == wanted)

    text, before = daemon.config.read_text(), in_force()
    lines = "".join(f"\n{key} = {value}" for key, value in limits.items())
    reload(text.replace("[limits]", "[limits]" + lines), before | limits)
    try:
        yield
    finally:
        reload(text, before)


def info_of(client, name):
    return next(info for info in client.list() if info.name == name)


async def until_queued(client, name, count):
    with trio.fail_after(PATIENCE):
        while not any(i.name == name and i.queued == count for i in await client.list()):  # noqa: ASYNC110
            await trio.sleep(0.005)


class Raw:
    """A connection that sends exactly what the test says, and need not wait for answers."""

    def __init__(self, daemon, greet=True):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(str(daemon.socket))
        self.socket.settimeout(PATIENCE)
        self.link = Link(self.socket)
        self.send = self.link.send
        self._frames = []
        if greet:
            self.send(hello())
            assert "result" in self.receive().header

    def infer(self, call_id, model, inputs, **fields):
        descriptions, buffers = pack(inputs)
        request = {"id": call_id, "op": "infer", "model": model, "inputs": descriptions}
        self.send(request | fields, buffers)

    def call(self, op, **fields):
        self.send({"id": -1, "op": op, **fields})
        return result_of(self.reply(-1).header)

    def settle(self):
        """Return once the daemon has seen everything sent so far."""
        self.call("list")

    def receive(self):
        while not self._frames:
            self._frames += self.link.receive()
        return self._frames.pop(0)

    def reply(self, call_id):
        others = []
        while (frame := self.receive()).header["id"] != call_id:
            others.append(frame)
        self._frames[:0] = others
        return frame

    def floats(self, call_id):
        frame = self.reply(call_id)
        assert "result" in frame.header, frame.header
        return np.frombuffer(frame.payload, np.float32).tolist()

    def error(self, call_id):
        error = self.reply(call_id).header["error"]
        return error["code"], error["message"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.link.close()
