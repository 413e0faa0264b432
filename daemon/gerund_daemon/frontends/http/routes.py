"""What each path answers."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus

from gerund.errors import Code, GerundError
from gerund.wire.codec import Fields
from gerund.wire.messages import optional
from gerund.wire.models import ModelInfo
from gerund_daemon.frontends.http.inference import read_request, write_response
from gerund_daemon.frontends.http.messages import (
    LIGHT_JSON_BYTES,
    HttpError,
    Request,
    Response,
    json_response,
    off_loop_if,
    parse_object,
)
from gerund_daemon.frontends.http.metrics import Metrics
from gerund_daemon.frontends.http.tensors import datatype_of
from gerund_daemon.models.arrays import infer_arrays
from gerund_daemon.models.manager import ModelManager

# Gerund keeps one version of each model.
VERSION = "1"
_MODEL = "/v2/models/(?P<model>[^/]+)(?:/versions/(?P<version>[^/]+))?"
_STORED = "/v2/repository/models/(?P<model>[^/]+)"


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    path: str
    handle: Callable[[Request], Awaitable[Response]]
    admin: bool = False


class Routes:
    def __init__(self, manager: ModelManager, metrics: Metrics) -> None:
        self._manager = manager
        routes = (
            Route("POST", f"{_MODEL}/infer", self._infer),
            Route("GET", "/v2/health/live", self._live),
            Route("GET", "/v2/health/ready", self._ready),
            Route("GET", f"{_MODEL}/ready", self._model_ready),
            Route("GET", "/metrics", metrics.scrape),
            Route("GET", "/v2", self._server_metadata),
            Route("GET", _MODEL, self._model_metadata),
            Route("POST", "/v2/repository/index", self._index),
            Route("POST", f"{_STORED}/load", self._load, admin=True),
            Route("POST", f"{_STORED}/unload", self._unload, admin=True),
        )
        self._routes = [(re.compile(f"{route.path}/?"), route) for route in routes]

    def find(self, method: str, path: str) -> tuple[Route, str]:
        """The route, and the model that the path names if it names one."""
        for pattern, route in self._routes:
            if not (match := pattern.fullmatch(path)):
                continue
            if route.method != ("GET" if method == "HEAD" else method):
                message = f"{path:.200} takes {route.method}, not {method:.20}"
                raise HttpError(
                    HTTPStatus.METHOD_NOT_ALLOWED, Code.UNSUPPORTED, message, allow=route.method
                )
            named = match.groupdict()
            if named.get("version") not in (None, VERSION):
                raise GerundError(Code.NOT_FOUND, f"a model's only version is {VERSION}")
            return route, named.get("model", "")
        raise GerundError(Code.NOT_FOUND, f"there is no route {path:.200}")

    async def _live(self, _: Request) -> Response:
        return _health("live", True)

    async def _ready(self, _: Request) -> Response:
        restoring = any(model.state == "starting" for model in self._manager.list())
        return _health("ready", not (restoring or self._manager.stopping))

    async def _model_ready(self, request: Request) -> Response:
        ready = self._manager.info(request.model).state == "ready" and not self._manager.stopping
        return _health("ready", ready, name=request.model)

    async def _server_metadata(self, _: Request) -> Response:
        extensions = ["binary_tensor_data", "model_repository"]
        return json_response(
            {"name": "gerund", "version": self._manager.version, "extensions": extensions}
        )

    async def _model_metadata(self, request: Request) -> Response:
        model = await self._manager.ready_info(request.model)
        return json_response(
            {
                "name": model.name,
                "versions": [VERSION],
                "platform": "onnx_onnxv1",
                "inputs": [_tensor_metadata(spec) for spec in model.inputs],
                "outputs": [_tensor_metadata(spec) for spec in model.outputs],
            }
        )

    async def _infer(self, request: Request) -> Response:
        # An unknown model is refused before its body is parsed.
        self._manager.deployment(request.model)
        limits = self._manager.settings.limits
        heavy = len(request.json) > LIGHT_JSON_BYTES
        asked = await off_loop_if(heavy, read_request, request, limits)
        outputs = await infer_arrays(
            self._manager,
            request.model,
            asked.inputs,
            outputs=list(asked.outputs) or None,
            timeout=asked.timeout,
            request_id=asked.id,
        )
        as_json = sum(array.size for name, array in outputs.items() if not asked.is_binary(name))
        head = {"model_name": request.model, "model_version": VERSION}
        heavy = as_json * 16 > LIGHT_JSON_BYTES
        return await off_loop_if(heavy, write_response, head, asked, outputs, limits)

    async def _index(self, request: Request) -> Response:
        only_ready = optional(await _options(request), "ready", bool)
        models = [m for m in self._manager.list() if m.state == "ready" or not only_ready]
        return json_response([_index_entry(model) for model in models])

    async def _load(self, request: Request) -> Response:
        if optional(await _options(request), "parameters", dict):
            message = "HTTP loads only stored models, as stored; upload others with gectl load"
            raise GerundError(Code.UNSUPPORTED, message)
        await self._manager.load_stored(request.model)
        return json_response({})

    async def _unload(self, request: Request) -> Response:
        await self._manager.unload(request.model, keep_stored=True)
        return json_response({})


async def _options(request: Request) -> Fields:
    if not request.json:
        return {}
    return await off_loop_if(len(request.json) > LIGHT_JSON_BYTES, parse_object, request.json)


def _health(question: str, answer: bool, **more: str) -> Response:
    # The protocol says "no" with a status of 4xx.
    status = HTTPStatus.OK if answer else HTTPStatus.BAD_REQUEST
    return json_response({**more, question: answer}, status)


def _tensor_metadata(spec: Fields) -> Fields:
    shape = ["?"] if spec["shape"] is None else spec["shape"]
    return {
        "name": spec["name"],
        "datatype": datatype_of(spec["dtype"]) or spec["dtype"].upper(),
        "shape": [dim if isinstance(dim, int) else -1 for dim in shape],
    }


def _index_entry(model: ModelInfo) -> Fields:
    state, reason = {
        "ready": ("READY", ""),
        "starting": ("LOADING", ""),
        "restarting": ("LOADING", model.last_error),
        "stored": ("UNAVAILABLE", "unloaded"),
    }.get(model.state, ("UNAVAILABLE", model.last_error))
    return {"name": model.name, "version": VERSION, "state": state, "reason": reason or ""}
