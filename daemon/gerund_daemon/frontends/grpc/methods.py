"""What the methods of `inference.GRPCInferenceService` answer."""

from collections.abc import Awaitable, Callable
from functools import partial

from google.protobuf.message import Message

from gerund.errors import Code, GerundError
from gerund.wire.codec import Buffer
from gerund_daemon.frontends.grpc.generated import inference_pb2 as pb
from gerund_daemon.frontends.grpc.inference import infer
from gerund_daemon.frontends.grpc.messages import Call, M, Method, parse
from gerund_daemon.frontends.inference_protocol import metadata, triton
from gerund_daemon.frontends.inference_protocol.requests import check_version
from gerund_daemon.models.gateway import Gateway
from gerund_daemon.models.manager import ModelManager
from gerund_daemon.system.settings import over_limit


def inference_methods(gateway: Gateway) -> dict[bytes, Method]:
    """By path."""
    manager = gateway.manager

    def method(
        kind: type[M], answer: Callable[[ModelManager, M], Awaitable[Message]], admin: bool = False
    ) -> Method:
        async def handle(call: Call) -> list[Buffer]:
            size, limits = len(call.message), manager.settings.limits
            if size > limits.max_header_bytes:
                raise over_limit("the request's bytes number", size, limits, "max_header_bytes")
            return [(await answer(manager, parse(kind, call.message))).SerializeToString()]

        return Method(handle, admin)

    methods = {
        "ModelInfer": Method(partial(infer, gateway)),
        "ServerLive": method(pb.Empty, _live),
        "ServerReady": method(pb.Empty, _ready),
        "ServerMetadata": method(pb.Empty, _server_metadata),
        "ModelReady": method(pb.ModelName, _model_ready),
        "ModelMetadata": method(pb.ModelName, _model_metadata),
        "ModelConfig": method(pb.ModelName, _config),
        "ModelStatistics": method(pb.ModelName, _statistics),
        "RepositoryIndex": method(pb.IndexRequest, _index),
        "RepositoryModelLoad": method(pb.StoredModel, _load, admin=True),
        "RepositoryModelUnload": method(pb.StoredModel, _unload, admin=True),
    }
    return {f"/inference.GRPCInferenceService/{name}".encode(): m for name, m in methods.items()}


async def _live(manager: ModelManager, _: pb.Empty) -> Message:
    return pb.Health(yes=True)


async def _ready(manager: ModelManager, _: pb.Empty) -> Message:
    return pb.Health(yes=metadata.server_is_ready(manager))


async def _server_metadata(manager: ModelManager, _: pb.Empty) -> Message:
    return pb.ServerMetadata(**metadata.server_metadata(manager))


async def _model_ready(manager: ModelManager, model: pb.ModelName) -> Message:
    # Triton's client raises on any status but OK, where over HTTP it takes a 404 for "no".
    try:
        return pb.Health(yes=metadata.model_is_ready(manager, _name(model)))
    except GerundError:
        return pb.Health(yes=False)


async def _model_metadata(manager: ModelManager, model: pb.ModelName) -> Message:
    return pb.ModelMetadata(**await metadata.model_metadata(manager, _name(model)))


async def _config(manager: ModelManager, model: pb.ModelName) -> Message:
    return pb.ConfigResponse(config=await triton.model_config(manager, _name(model)))


async def _statistics(manager: ModelManager, model: pb.ModelName) -> Message:
    return pb.StatisticsResponse(**triton.statistics(manager, _name(model)))


async def _index(manager: ModelManager, request: pb.IndexRequest) -> Message:
    return pb.IndexResponse(models=metadata.repository_index(manager, only_ready=request.ready))


async def _load(manager: ModelManager, request: pb.StoredModel) -> Message:
    if request.parameters:
        message = "gRPC loads only stored models, as stored; upload others with gectl load"
        raise GerundError(Code.UNSUPPORTED, message)
    await manager.load_stored(request.model_name)
    return pb.Empty()


async def _unload(manager: ModelManager, request: pb.StoredModel) -> Message:
    await manager.unload(request.model_name, keep_stored=True)
    return pb.Empty()


def _name(model: pb.ModelName) -> str:
    check_version(model.version)
    return model.name
