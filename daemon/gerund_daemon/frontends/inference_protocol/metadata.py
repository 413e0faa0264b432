"""What the protocol says of the server and its models."""

from gerund.wire.codec import Fields
from gerund.wire.models import ModelInfo
from gerund_daemon.frontends.inference_protocol.datatypes import datatype_of
from gerund_daemon.frontends.inference_protocol.requests import VERSION
from gerund_daemon.models.manager import ModelManager

PLATFORM = "onnx_onnxv1"
_EXTENSIONS = ("binary_tensor_data", "model_repository", "model_configuration", "statistics")


def server_is_ready(manager: ModelManager) -> bool:
    """One failed model does not make the server unready."""
    starting = manager.expects_models or any(m.state == "starting" for m in manager.list())
    return not (starting or manager.stopping)


def model_is_ready(manager: ModelManager, name: str) -> bool:
    return manager.info(name).state == "ready" and not manager.stopping


def server_metadata(manager: ModelManager) -> Fields:
    return {"name": "gerund", "version": manager.version, "extensions": list(_EXTENSIONS)}


async def model_metadata(manager: ModelManager, name: str) -> Fields:
    model = await manager.ready_info(name)
    return {
        "name": model.name,
        "versions": [VERSION],
        "platform": PLATFORM,
        "inputs": [tensor_metadata(spec) for spec in model.inputs],
        "outputs": [tensor_metadata(spec) for spec in model.outputs],
    }


def tensor_metadata(spec: Fields) -> Fields:
    """A free size is -1, and an unknown rank is [-1]."""
    shape = ["?"] if spec["shape"] is None else spec["shape"]
    return {
        "name": spec["name"],
        "datatype": datatype_of(spec["dtype"]),
        "shape": [dim if isinstance(dim, int) else -1 for dim in shape],
    }


def repository_index(manager: ModelManager, *, only_ready: bool) -> list[Fields]:
    return [_index_entry(m) for m in manager.list() if m.state == "ready" or not only_ready]


def _index_entry(model: ModelInfo) -> Fields:
    state, reason = {
        "ready": ("READY", ""),
        "starting": ("LOADING", ""),
        "restarting": ("LOADING", model.last_error),
        "stored": ("UNAVAILABLE", "unloaded"),
    }.get(model.state, ("UNAVAILABLE", model.last_error))
    return {"name": model.name, "version": VERSION, "state": state, "reason": reason or ""}
