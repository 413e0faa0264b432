"""The request path alone: a one-operator model on each front, beside a bare trio relay."""

import json
import multiprocessing
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import grpc
import msgpack
import numpy as np
import onnx
import onnx.parser
import trio
import tritonclient.grpc
import tritonclient.http
from tritonclient.grpc import service_pb2_grpc

from benchmarks.setting import Setting
from tests.daemon.fronts import FrontsDaemon, grpc_request

MODEL = '<ir_version: 9, opset_import: ["" : 18]> g (float[N] x) => (float[N] y) { y = Relu(x) }'
READ_SIZE = 1 << 16
CALLS = 150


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


def post(sock: socket.socket, text: bytes, raw: bytes = b"") -> tuple[dict, bytes]:
    """The least that an HTTP client must do, so that the time is the daemon's."""
    sock.sendall(
        b"POST /v2/models/relu/infer HTTP/1.1\r\nHost: gerund\r\nContent-Length: %d\r\n"
        b"Inference-Header-Content-Length: %d\r\n\r\n%b%b"
        % (len(text) + len(raw), len(text), text, raw)
    )
    head, _, body = sock.recv(READ_SIZE).partition(b"\r\n\r\n")
    headers = dict(line.split(b": ") for line in head.split(b"\r\n")[1:])
    assert head.startswith(b"HTTP/1.1 200") and len(body) == int(headers[b"content-length"])
    length = int(headers.get(b"inference-header-content-length", len(body)))
    return json.loads(body[:length]), body[length:]


def http_binary(sock: socket.socket, x: np.ndarray) -> np.ndarray:
    entry = {"name": "x", "datatype": "FP32", "shape": x.shape}
    entry["parameters"] = {"binary_data_size": x.nbytes}
    text = json.dumps({"inputs": [entry], "parameters": {"binary_data_output": True}})
    answer, raw = post(sock, text.encode(), x.tobytes())
    return np.frombuffer(raw, np.float32).reshape(answer["outputs"][0]["shape"])


def http_json(sock: socket.socket, x: np.ndarray) -> np.ndarray:
    entry = {"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.tolist()}
    (output,) = post(sock, json.dumps({"inputs": [entry]}).encode())[0]["outputs"]
    return np.array(output["data"], np.float32).reshape(output["shape"])


def triton_infer(protocol: ModuleType, client: Any, x: np.ndarray) -> np.ndarray:
    given = protocol.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)
    return client.infer("relu", [given]).as_numpy("y")


def grpc_stub(stub: service_pb2_grpc.GRPCInferenceServiceStub, x: np.ndarray) -> np.ndarray:
    answer = stub.ModelInfer(grpc_request("relu", {"x": x}))
    return np.frombuffer(answer.raw_output_contents[0], np.float32).reshape(answer.outputs[0].shape)


def round_trips(setting: Setting) -> Iterator[str]:
    (ours, front), (back, far) = socket.socketpair(), socket.socketpair()
    spawn = multiprocessing.get_context("spawn")
    x = np.ones(16, np.float32)

    def bare() -> np.ndarray:
        ours.sendall(msgpack.packb({"id": 1, "op": "infer", "x": x.tobytes()}))
        return np.frombuffer(msgpack.unpackb(ours.recv(READ_SIZE))["x"], np.float32)

    with FrontsDaemon() as daemon, daemon.client() as client, ExitStack() as stack:
        for target, sockets in ((relay, (front, back)), (echo, (far,))):
            process = spawn.Process(target=target, args=sockets)
            process.start()
            stack.callback(process.kill)
        onnx.save(onnx.parser.parse_model(MODEL), daemon.folder / "relu.onnx")
        client.load(daemon.folder / "relu.onnx")
        kept = stack.enter_context(daemon.connect())
        triton = tritonclient.http.InferenceServerClient(f"127.0.0.1:{daemon.port}")
        stack.enter_context(triton)
        channel = stack.enter_context(grpc.insecure_channel(daemon.grpc_address))
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        remote = stack.enter_context(tritonclient.grpc.InferenceServerClient(daemon.grpc_address))
        # Each side, and the side that it is held against.
        sides = {
            "bare relay": (bare, "bare relay"),
            "socket": (lambda: client.infer("relu", {"x": x})["y"], "bare relay"),
            "HTTP, binary": (lambda: http_binary(kept, x), "socket"),
            "HTTP, JSON": (lambda: http_json(kept, x), "socket"),
            "tritonclient.http": (lambda: triton_infer(tritonclient.http, triton, x), "socket"),
            "gRPC": (lambda: grpc_stub(stub, x), "socket"),
            "tritonclient.grpc": (lambda: triton_infer(tritonclient.grpc, remote, x), "socket"),
        }
        assert all((call() == x).all() for call, _ in sides.values())
        blocks = [
            {name: block_median(call, CALLS) for name, (call, _) in sides.items()}
            for _ in range(setting.rounds)
        ]
        compute = statistics.median(client.infer("relu", {"x": x}).compute_time for _ in range(99))
    for name, (_, base) in sides.items():
        seconds = statistics.median(block[name] for block in blocks)
        ratio = statistics.median(block[name] / block[base] for block in blocks)
        yield f"{name:20}{seconds * 1e6:6.0f} µs {ratio:6.2f}× {base}"
    yield f"{'the run alone':20}{compute * 1e6:6.0f} µs"
