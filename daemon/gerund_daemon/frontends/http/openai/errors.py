"""Errors in the shape that OpenAI's clients read."""

import json
import re
from http import HTTPStatus

from gerund.errors import Code, GerundError
from gerund.wire.codec import Fields
from gerund_daemon.frontends.http.messages import Response, error_response
from gerund_daemon.frontends.inference_protocol.tokens import Unauthenticated

PATH_PREFIX = b"/v1/"
# A message about one parameter starts with its name in quotes.
_PARAMETER = re.compile(r"'([\w.\[\]]+)'")
_PAST_CONTEXT = re.compile(r"the (prompt has|messages have|chat template wrote at least) \d")


class ModelNotFound(GerundError):
    """As opposed to a path that is not found."""


def openai_error_response(error: GerundError) -> Response:
    response = error_response(error)
    response.parts = [json.dumps(error_body(error, response.status)).encode()]
    return response


def error_body(error: GerundError, status: HTTPStatus) -> Fields:
    parameter = _PARAMETER.match(error.message)
    return {
        "error": {
            "message": error.message,
            "type": "server_error" if status >= 500 else "invalid_request_error",
            "param": parameter and parameter[1],
            "code": _code_of(error),
        }
    }


def _code_of(error: GerundError) -> str:
    """OpenAI's own where programs act on it, and otherwise Gerund's."""
    if isinstance(error, Unauthenticated):
        return "invalid_api_key"
    if isinstance(error, ModelNotFound):
        return "model_not_found"
    if error.code == Code.INVALID_ARGUMENT and _PAST_CONTEXT.match(error.message):
        return "context_length_exceeded"
    return error.code
