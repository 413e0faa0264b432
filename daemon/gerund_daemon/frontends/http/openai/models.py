"""`/v1/models`, and the model that a request names."""

from gerund.errors import Code
from gerund.wire.codec import Fields
from gerund.wire.models import ModelInfo, name_from
from gerund_daemon.frontends.http.messages import Request, Response, json_response
from gerund_daemon.frontends.http.openai.errors import ModelNotFound
from gerund_daemon.models.manager import ModelManager


def find_model(manager: ModelManager, asked: str) -> str:
    """`hf:OWNER/NAME` and a folder's path are loaded as NAME, so they find it too, in any case."""
    loaded = manager.counters().keys()
    if asked in loaded:
        return asked
    short = name_from(asked[:1000].partition("@")[0].rstrip("/").rpartition("/")[2])
    alike = [short] if short in loaded else [n for n in loaded if n.lower() == short.lower()]
    if len(alike) == 1:
        return alike[0]
    known = ", ".join(list(loaded)[:20]) or "none"
    raise ModelNotFound(Code.NOT_FOUND, f"no model is called {asked!r:.200} (loaded: {known})")


async def list_models(manager: ModelManager, _: Request) -> Response:
    models = [_described(manager.info(name)) for name in manager.counters()]
    return json_response({"object": "list", "data": models})


async def retrieve_model(manager: ModelManager, request: Request) -> Response:
    return json_response(_described(manager.info(find_model(manager, request.model))))


def _described(model: ModelInfo) -> Fields:
    created = int(model.loaded_at)
    return {"id": model.name, "object": "model", "created": created, "owned_by": "gerund"}
