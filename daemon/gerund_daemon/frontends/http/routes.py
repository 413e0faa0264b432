"""What the Open Inference Protocol's paths answer."""

from functools import partial
from http import HTTPStatus

from gerund.errors import Code, GerundError
from gerund.wire.codec import Fields
from gerund.wire.messages import optional
from gerund_daemon.frontends.http.inference import infer
from gerund_daemon.frontends.http.json_bodies import read_json
from gerund_daemon.frontends.http.messages import Request, Response, json_response
from gerund_daemon.frontends.http.routing import MODEL_PATH, Route
from gerund_daemon.frontends.inference_protocol import metadata, triton
from gerund_daemon.models.gateway import Gateway
from gerund_daemon.models.manager import ModelManager

_STORED_PATH = "/v2/repository/models/(?P<model>[^/]+)"


def inference_protocol_routes(gateway: Gateway) -> list[Route]:
    manager = gateway.manager
    return [
        Route("POST", f"{MODEL_PATH}/infer", partial(infer, gateway)),
        Route("GET", "/v2/health/live", _live),
        Route("GET", "/v2/health/ready", partial(_ready, manager)),
        Route("GET", f"{MODEL_PATH}/ready", partial(_model_ready, manager)),
        Route("GET", "/v2", partial(_server_metadata, manager)),
        Route("GET", MODEL_PATH, partial(_model_metadata, manager)),
        Route("GET", f"{MODEL_PATH}/config", partial(_config, manager)),
        Route("GET", f"{MODEL_PATH}/stats", partial(_statistics, manager)),
        Route("POST", "/v2/repository/index", partial(_index, manager)),
        Route("POST", f"{_STORED_PATH}/load", partial(_load, manager), admin=True),
        Route("POST", f"{_STORED_PATH}/unload", partial(_unload, manager), admin=True),
    ]


async def _live(_: Request) -> Response:
    return _health("live", True)


async def _ready(manager: ModelManager, _: Request) -> Response:
    return _health("ready", metadata.server_is_ready(manager))


async def _model_ready(manager: ModelManager, request: Request) -> Response:
    return _health("ready", metadata.model_is_ready(manager, request.model), name=request.model)


async def _server_metadata(manager: ModelManager, _: Request) -> Response:
    return json_response(metadata.server_metadata(manager))


async def _model_metadata(manager: ModelManager, request: Request) -> Response:
    # The path of all models' statistics is also that of a model called so, which comes first.
    if request.model == "stats" and "stats" not in manager.counters():
        return json_response(triton.statistics(manager, ""))
    return json_response(await metadata.model_metadata(manager, request.model))


async def _config(manager: ModelManager, request: Request) -> Response:
    return json_response(await triton.model_config(manager, request.model))


async def _statistics(manager: ModelManager, request: Request) -> Response:
    return json_response(triton.statistics(manager, request.model))


async def _index(manager: ModelManager, request: Request) -> Response:
    only_ready = bool(optional(await _options(request), "ready", bool))
    return json_response(metadata.repository_index(manager, only_ready=only_ready))


async def _load(manager: ModelManager, request: Request) -> Response:
    if optional(await _options(request), "parameters", dict):
        message = "HTTP loads only stored models, as stored; upload others with gectl load"
        raise GerundError(Code.UNSUPPORTED, message)
    await manager.load_stored(request.model)
    return json_response({})


async def _unload(manager: ModelManager, request: Request) -> Response:
    await manager.unload(request.model, keep_stored=True)
    return json_response({})


async def _options(request: Request) -> Fields:
    return await read_json(request, lambda fields: fields) if request.json else {}


def _health(question: str, answer: bool, **more: str) -> Response:
    # The protocol says "no" with a status of 4xx.
    status = HTTPStatus.OK if answer else HTTPStatus.BAD_REQUEST
    return json_response({**more, question: answer}, status)
