"""A daemon that also serves HTTP on a free port."""

import http.client
import json
import socket

from tests.daemon.harness import Daemon

ADMIN = {"Authorization": "Bearer admin-token-for-tests"}
INFER = {"Authorization": "Bearer infer-token-for-tests"}


class HttpDaemon(Daemon):
    def __init__(self, *, host="127.0.0.1", admin=True, infer=False, limits=""):
        super().__init__("--http", f"{host}:0")
        lines = [self.config.read_text(), "[limits]", limits, "[http]"]
        for wanted, key, header in (admin, "token_file", ADMIN), (infer, "infer_token_file", INFER):
            if wanted:
                (self.folder / key).write_text(header["Authorization"].split()[1] + "\n")
                lines.append(f'{key} = "{self.folder / key}"')
        self.config.write_text("\n".join(lines))

    @property
    def port(self):
        return self.port_of("http")

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)

    def request(self, method, path, body=None, headers=None):
        """The status, and the body: parsed if it is JSON."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            body = json.dumps(body) if isinstance(body, dict) else body
            connection.request(method, path, body, headers or {})
            return read_answer(connection.getresponse())
        finally:
            connection.close()


def read_answer(response):
    body = response.read()
    if response.getheader("content-type") == "application/json":
        body = json.loads(body, parse_constant=lambda word: f"invalid JSON: {word}")
    return response.status, body


def answer_on(sock):
    response = http.client.HTTPResponse(sock)
    response.begin()
    return read_answer(response)


def json_request(data, shape=(1, 3), **fields):
    return {"inputs": [{"name": "x", "datatype": "FP32", "shape": shape, "data": data}], **fields}
