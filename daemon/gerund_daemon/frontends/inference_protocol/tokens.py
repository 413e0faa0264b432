"""Bearer tokens, and what each allows."""

import hashlib
import hmac

from gerund.errors import Code, GerundError
from gerund_daemon.system.settings import Http


class Unauthenticated(GerundError):
    """No token or a wrong one, as opposed to a token that may not do this."""


def check_token(authorization: str, settings: Http, *, loopback: bool, admin: bool) -> None:
    """`loopback` speaks of the address that is served, since a proxy hides the caller's."""
    if loopback and not admin and settings.infer_token is None:
        return
    if admin and settings.token is None:
        message = "load and unload over the network need a token, and http.token_file is not set"
        raise GerundError(Code.PERMISSION_DENIED, message)
    scheme, _, offered = authorization.partition(" ")
    offered = offered.strip() if scheme.lower() == "bearer" else ""
    is_admin, may_infer = _same(offered, settings.token), _same(offered, settings.infer_token)
    if not (is_admin or may_infer):
        message = "the token is wrong" if offered else "send 'Authorization: Bearer TOKEN'"
        raise Unauthenticated(Code.PERMISSION_DENIED, message)
    if admin and not is_admin:
        raise GerundError(Code.PERMISSION_DENIED, "this token may not load or unload models")


def _same(offered: str, token: str | None) -> bool:
    # Comparing digests keeps the token's length out of the timing too.
    return token is not None and hmac.compare_digest(
        hashlib.sha256(offered.encode("latin-1")).digest(), hashlib.sha256(token.encode()).digest()
    )
