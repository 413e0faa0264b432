"""From a method and a path to the handler that answers them."""

import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from http import HTTPStatus
from urllib.parse import unquote

import httptools

from gerund.errors import Code, GerundError
from gerund_daemon.frontends.http.messages import HttpError, Request, Response
from gerund_daemon.frontends.inference_protocol.requests import check_version, invalid

MODEL_PATH = "/v2/models/(?P<model>[^/]+)(?:/versions/(?P<version>[^/]+))?"
_REMEMBERED_TARGETS = 128


@dataclass(frozen=True, slots=True)
class Route:
    # A GET route answers HEAD too.
    method: str
    # A regular expression. Its group `model`, if it has one, becomes the request's model.
    path: str
    # It may raise GerundError, and is cancelled when the client leaves.
    handle: Callable[[Request], Awaitable[Response]]
    # Whether it takes the admin token.
    admin: bool = False


class Router:
    def __init__(self, routes: Iterable[Route]) -> None:
        self._routes = [(re.compile(f"{route.path}/?"), route) for route in routes]
        self.find = lru_cache(_REMEMBERED_TARGETS)(self._find)

    def _find(self, method: str, target: bytes) -> tuple[Route, str]:
        """The route, and the model that the path names if it names one."""
        path, allowed = _path_of(target), []
        for pattern, route in self._routes:
            if not (match := pattern.fullmatch(path)):
                continue
            if route.method == ("GET" if method == "HEAD" else method):
                named = match.groupdict()
                check_version(named.get("version"))
                return route, named.get("model", "")
            allowed.append(route.method)
        if not allowed:
            raise GerundError(Code.NOT_FOUND, f"there is no route {path:.200}{self._hint(path)}")
        allow = ", ".join(allowed)
        message = f"{path:.200} takes {allow}, not {method:.20}"
        raise HttpError(HTTPStatus.METHOD_NOT_ALLOWED, Code.UNSUPPORTED, message, allow=allow)

    def _hint(self, path: str) -> str:
        """Some of OpenAI's clients want `/v1` at the end of the base URL, and some add it."""
        meant = "/v1" + re.sub("^(/+v1)*/+", "/", path)
        is_known = any(pattern.fullmatch(meant) for pattern, _ in self._routes)
        return f"; did you mean {meant:.200}?" if is_known else ""


def _path_of(target: bytes) -> str:
    try:
        return unquote((httptools.parse_url(target).path or b"/").decode("latin-1"))
    except httptools.HttpParserInvalidURLError:
        raise invalid(f"{target.decode('latin-1')!r:.200} is not a URL") from None
