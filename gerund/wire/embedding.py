"""What an `embed` call asks for, and what it gets; see docs/text-models.md."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import msgpack
import numpy as np

from gerund.errors import Code, GerundError
from gerund.wire.codec import Buffer, Fields
from gerund.wire.tensors import Array

MOST_TEXTS = 2048
# Text, or the ids of its tokens.
Text: TypeAlias = str | Sequence[int]

_FLOAT = np.dtype("<f4")


def pack_texts(texts: object, name: str = "texts") -> tuple[int, bytes]:
    """How many texts there are, and the call's payload. Errors call them `name`."""
    # A numpy array, or a column of a data frame.
    texts = texts.tolist() if hasattr(texts, "tolist") else texts
    checked = _checked([texts] if isinstance(texts, str) else texts, name)
    return len(checked), msgpack.packb(checked)


def unpack_texts(payload: Buffer, count: int) -> Sequence[Text]:
    try:
        texts = _checked(msgpack.unpackb(payload), "texts")
    except ValueError as error:
        raise _invalid(f"the texts are not valid MessagePack: {error}") from None
    if len(texts) != count:
        raise _invalid(f"'count' is {count}, but there are {len(texts)} texts")
    return texts


def pack_vectors(vectors: Array) -> bytes:
    return vectors.astype(_FLOAT, copy=False).tobytes()


@dataclass(frozen=True, slots=True, eq=False)
class Embeddings:
    """It can be indexed, iterated and given to numpy as `vectors` can."""

    # float32, with a row for each text.
    vectors: Array
    # How many tokens of each text the model read.
    tokens: Sequence[int]
    # The indices of the texts that were cut at the model's limit.
    truncated: Sequence[int]
    request_id: str
    queue_time: float
    compute_time: float
    # How many requests went to the worker together.
    batch_size: int
    # The operators and tasks in which the overflow guard tripped.
    tripped: Sequence[str] = ()

    @classmethod
    def from_wire(cls, result: Fields, payload: Buffer) -> Self:
        vectors = np.frombuffer(payload, _FLOAT).reshape(len(result["tokens"]), -1).copy()
        keys = ("tokens", "truncated", "request_id", "queue_time", "compute_time", "batch_size")
        return cls(vectors, **{key: result[key] for key in keys}, tripped=result.get("tripped", ()))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.vectors, dtype, copy=copy)

    def __len__(self) -> int:
        return len(self.vectors)

    def __iter__(self) -> Iterator[Array]:
        return iter(self.vectors)

    def __getitem__(self, index: Any) -> Any:
        return self.vectors[index]


def _checked(texts: object, name: str) -> Sequence[Text]:
    if not isinstance(texts, list | tuple):
        raise _invalid(f"{name!r} must be a text or a list of them, not {texts!r:.60}")
    if not 0 < len(texts) <= MOST_TEXTS:
        raise _invalid(f"{name!r} must have 1 to {MOST_TEXTS} texts, and has {len(texts)}")
    for index, text in enumerate(texts):
        if problem := _problem_with(text):
            raise _invalid(f"{name!r} at index {index} {problem}")
    return texts


def _problem_with(text: object) -> str | None:
    if not isinstance(text, str | list | tuple):
        return f"must be text or a list of token ids, not {text!r:.60}"
    if not text:
        return "is empty"
    if not isinstance(text, str):
        wrong = [token for token in text if type(token) is not int or not 0 <= token < 2**31]
        return f"holds {wrong[0]!r:.60}, which is no token id" if wrong else None
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return f"holds the lone surrogate U+{ord(text[error.start]):04X}, which is no character"
    return None


def _invalid(message: str) -> GerundError:
    return GerundError(Code.INVALID_ARGUMENT, message)
