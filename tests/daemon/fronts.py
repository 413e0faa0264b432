"""One request through any front, in a form that lets a test do harm at each stage.

A front is a class like `SocketRequest`; those in FRONTS go through test_front_faults.py.
"""

import http.client
import json
import socket

import numpy as np
from tritonclient.grpc import service_pb2

from gerund.errors import GerundError
from gerund.wire.codec import Encoder
from gerund.wire.messages import result_of
from gerund.wire.tensors import pack, unpack
from tests.daemon.grpc_by_hand import HandMade, framed
from tests.daemon.harness import PATIENCE
from tests.daemon.support import Raw
from tests.http.http_daemon import HttpDaemon

DATATYPES = {"float32": "FP32", "int64": "INT64"}


class FrontsDaemon(HttpDaemon):
    """A daemon that serves every front."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.command += ["--grpc", "127.0.0.1:0"]

    @property
    def grpc_address(self):
        return f"127.0.0.1:{self.port_of('grpc')}"

    def connect_grpc(self):
        sock = socket.create_connection(self.grpc_address.split(":"), PATIENCE)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return sock


class SocketRequest:
    """Making one connects and sends it, or with `half` only its first half. Models give floats."""

    def __init__(self, daemon, model, inputs, timeout=None, half=False):
        self._raw = Raw(daemon)
        descriptions, buffers = pack(inputs)
        payload = b"".join(buffers)
        header = {"id": 1, "op": "infer", "model": model, "inputs": descriptions}
        data = Encoder().encode(header | {"timeout": timeout}, len(payload)) + payload
        self._raw.socket.sendall(data[: len(data) // 2] if half else data)

    def outputs(self):
        """The arrays by name, or a GerundError with the daemon's code."""
        frame = self._raw.receive()
        return unpack(result_of(frame.header)["outputs"], frame.payload)

    def close(self):
        self._raw.link.close()


class HttpRequest:
    binary_answer = True

    def __init__(self, daemon, model, inputs, timeout=None, half=False):
        self._socket = daemon.connect()
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        data = http_request(model, inputs, timeout, binary_answer=self.binary_answer)
        self._socket.sendall(data[: len(data) // 2] if half else data)

    def outputs(self):
        with http.client.HTTPResponse(self._socket) as response:
            response.begin()
            body = response.read()
        length = int(response.getheader("inference-header-content-length", len(body)))
        answer = json.loads(body[:length])
        if response.status != 200:
            raise GerundError(answer["code"], answer["error"])
        (output,) = answer["outputs"]
        if self.binary_answer:
            return {output["name"]: np.frombuffer(body[length:], np.float32)}
        return {output["name"]: np.array(output["data"], np.float32)}

    def close(self):
        self._socket.close()


class HttpJsonRequest(HttpRequest):
    binary_answer = False


def http_request(model, inputs, timeout=None, *, binary_answer=True):
    entries = [
        {"name": name, "datatype": DATATYPES[array.dtype.name], "shape": array.shape}
        | {"parameters": {"binary_data_size": array.nbytes}}
        for name, array in inputs.items()
    ]
    parameters = {"binary_data_output": binary_answer, "timeout": int((timeout or 0) * 1e6)}
    text = json.dumps({"inputs": entries, "parameters": parameters}).encode()
    body = b"".join([text, *(array.tobytes() for array in inputs.values())])
    head = (
        f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: test\r\n"
        f"Inference-Header-Content-Length: {len(text)}\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


class GrpcRequest:
    def __init__(self, daemon, model, inputs, timeout=None, half=False):
        self._connection = HandMade(daemon.connect_grpc())
        body = framed(grpc_request(model, inputs).SerializeToString())
        headers = {"grpc-timeout": f"{int(timeout * 1000)}m"} if timeout else {}
        body = body[: len(body) // 2] if half else body
        self._connection.start("ModelInfer", body, headers, end=not half)

    def outputs(self):
        answer = service_pb2.ModelInferResponse.FromString(self._connection.answer())
        return {answer.outputs[0].name: np.frombuffer(answer.raw_output_contents[0], np.float32)}

    def close(self):
        self._connection.socket.close()


def grpc_request(model, inputs):
    tensors = [
        {"name": name, "datatype": DATATYPES[array.dtype.name], "shape": array.shape}
        for name, array in inputs.items()
    ]
    raw = [array.tobytes() for array in inputs.values()]
    return service_pb2.ModelInferRequest(model_name=model, inputs=tensors, raw_input_contents=raw)


FRONTS = {
    "socket": SocketRequest,
    "http": HttpRequest,
    "http-json": HttpJsonRequest,
    "grpc": GrpcRequest,
}
