"""The Open Inference Protocol v2 and Prometheus metrics, over HTTP."""

from gerund_daemon.frontends.http.server import serve

__all__ = ["serve"]
