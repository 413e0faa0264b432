"""A lean trio client for each front. `infer` gives the answer's id and `y`, or raises GerundError.

`give_up` follows a cancelled `infer`, and leaves the client able to go on.
"""

import json

import grpc
import numpy as np
import trio
from tritonclient.grpc import service_pb2, service_pb2_grpc

from gerund_client import AsyncClient, GerundError
from tests.daemon.fronts import FrontsDaemon, grpc_request, http_request

Answer = tuple[str, np.ndarray]


class SocketClient:
    def __init__(self, daemon: FrontsDaemon) -> None:
        self._client = AsyncClient(daemon.socket)

    async def infer(self, model: str, x: np.ndarray, request_id: str) -> Answer:
        outputs = await self._client.infer(model, {"x": x}, request_id=request_id)
        return outputs.request_id, outputs["y"]

    async def aclose(self) -> None:
        await self._client.aclose()

    give_up = aclose


class HttpClient:
    def __init__(self, daemon: FrontsDaemon) -> None:
        self._port = daemon.port
        self._stream: trio.SocketStream | None = None

    async def infer(self, model: str, x: np.ndarray, request_id: str) -> Answer:
        stream = self._stream = self._stream or await trio.open_tcp_stream("127.0.0.1", self._port)
        named = f"\r\nX-Request-Id: {request_id}\r\n".encode()
        await stream.send_all(http_request(model, {"x": x}).replace(b"\r\n", named, 1))
        head, _, body = (await stream.receive_some()).partition(b"\r\n\r\n")
        headers = dict(line.split(b": ") for line in head.split(b"\r\n")[1:])
        while len(body) < int(headers[b"content-length"]):
            body += await stream.receive_some(1 << 18)
        length = int(headers.get(b"inference-header-content-length", len(body)))
        answer = json.loads(body[:length])
        if "error" in answer:
            raise GerundError(answer["code"], answer["error"])
        y = np.frombuffer(body[length:], np.float32).reshape(answer["outputs"][0]["shape"])
        return answer["id"], y

    async def aclose(self) -> None:
        if stream := self._stream:
            self._stream = None
            await stream.aclose()

    give_up = aclose


class GrpcClient:
    def __init__(self, daemon: FrontsDaemon) -> None:
        self._channel = grpc.insecure_channel(daemon.grpc_address)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    async def infer(self, model: str, x: np.ndarray, request_id: str) -> Answer:
        request = grpc_request(model, {"x": x})
        request.id = request_id
        done, token = trio.Event(), trio.lowlevel.current_trio_token()
        self._call = call = self._stub.ModelInfer.future(request)
        call.add_done_callback(lambda _: call.cancelled() or token.run_sync_soon(done.set))
        await done.wait()
        if call.exception():
            code = dict(call.trailing_metadata()).get("gerund-code", call.code().name)
            raise GerundError(code, call.details())
        answer: service_pb2.ModelInferResponse = call.result()
        y = np.frombuffer(answer.raw_output_contents[0], np.float32)
        return answer.id, y.reshape(answer.outputs[0].shape)

    async def give_up(self) -> None:
        self._call.cancel()

    async def aclose(self) -> None:
        self._channel.close()


CLIENTS = {"socket": SocketClient, "HTTP": HttpClient, "gRPC": GrpcClient}
