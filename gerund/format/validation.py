"""Checks a graph that comes from outside."""

from collections.abc import Iterator
from contextlib import contextmanager

from gerund.errors import Code, GerundError

DEEPEST_NESTING = 32


@contextmanager
def blaming(what: object) -> Iterator[None]:
    """Rules assume well-formed nodes, so whatever they raise on others is the model's fault."""
    try:
        yield
    except GerundError:
        raise
    except Exception as error:
        detail = error if isinstance(error, ValueError) else repr(error)
        raise GerundError(Code.INVALID_MODEL, f"{what} is malformed: {detail}") from error
