"""The request path alone: a one-operator model, beside a bare trio relay to a second process.

python -m benchmarks.round_trip
"""

import argparse
import multiprocessing
import socket
import statistics
import time
from collections.abc import Callable

import msgpack
import numpy as np
import onnx
import onnx.parser
import trio

from tests.daemon.harness import Daemon

MODEL = '<ir_version: 9, opset_import: ["" : 18]> g (float[N] x) => (float[N] y) { y = Relu(x) }'
READ_SIZE = 1 << 16


def echo(sock: socket.socket) -> None:
    while data := sock.recv(READ_SIZE):
        sock.sendall(msgpack.packb(msgpack.unpackb(data)))


def relay(front: socket.socket, back: socket.socket) -> None:
    async def serve() -> None:
        client, worker = (
            trio.SocketStream(trio.socket.from_stdlib_socket(s)) for s in (front, back)
        )
        async for data in client:
            await worker.send_all(msgpack.packb(msgpack.unpackb(data)))
            await client.send_all(msgpack.packb(msgpack.unpackb(await worker.receive_some())))

    trio.run(serve)


def block_median(call: Callable[[], object], calls: int) -> float:
    times = []
    for _ in range(calls + calls // 10):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times[-calls:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=10)
    parser.add_argument("--calls", type=int, default=300)
    arguments = parser.parse_args()
    (ours, front), (back, far) = socket.socketpair(), socket.socketpair()
    spawn = multiprocessing.get_context("spawn")
    spawn.Process(target=relay, args=(front, back), daemon=True).start()
    spawn.Process(target=echo, args=(far,), daemon=True).start()
    x = np.ones(16, np.float32)

    def bare() -> object:
        ours.sendall(msgpack.packb({"id": 1, "op": "infer", "x": x.tobytes()}))
        return msgpack.unpackb(ours.recv(READ_SIZE))

    with Daemon() as daemon, daemon.client() as client:
        onnx.save(onnx.parser.parse_model(MODEL), daemon.folder / "relu.onnx")
        client.load(daemon.folder / "relu.onnx")
        sides = {"bare relay": bare, "gerund": lambda: client.infer("relu", {"x": x})}
        blocks = [
            [block_median(call, arguments.calls) for call in sides.values()]
            for _ in range(arguments.blocks)
        ]
        compute = statistics.median(client.infer("relu", {"x": x}).compute_time for _ in range(99))
    for name, times in zip(sides, zip(*blocks, strict=True), strict=True):
        print(f"{name:12}{statistics.median(times) * 1e6:8.0f} µs")
    print(f"{'of it, run':12}{compute * 1e6:8.0f} µs")
    print(f"{'ratio':12}{statistics.median(ours / bare for bare, ours in blocks):8.2f}")


if __name__ == "__main__":
    main()
