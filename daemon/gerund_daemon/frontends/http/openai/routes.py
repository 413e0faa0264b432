"""The paths of OpenAI's API that Gerund answers."""

from functools import partial

from gerund_daemon.frontends.http.openai.choices import ChatWriter, CompletionWriter
from gerund_daemon.frontends.http.openai.completions import complete
from gerund_daemon.frontends.http.openai.embeddings import embeddings
from gerund_daemon.frontends.http.openai.models import list_models, retrieve_model
from gerund_daemon.frontends.http.openai.requests import read_chat, read_completion
from gerund_daemon.frontends.http.routing import Route
from gerund_daemon.models.gateway import Gateway


def openai_routes(gateway: Gateway) -> list[Route]:
    return [
        Route("POST", "/v1/chat/completions", partial(complete, gateway, read_chat, ChatWriter)),
        Route(
            "POST", "/v1/completions", partial(complete, gateway, read_completion, CompletionWriter)
        ),
        Route("POST", "/v1/embeddings", partial(embeddings, gateway)),
        Route("GET", "/v1/models", partial(list_models, gateway.manager)),
        Route("GET", "/v1/models/(?P<model>.+)", partial(retrieve_model, gateway.manager)),
    ]
