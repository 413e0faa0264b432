"""ONNX tensors, types and attributes as arrays, dtypes and plain values."""

import math
import mmap
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, numpy_helper

from gerund.compiler.onnx_file import is_inside_folder
from gerund.errors import Code, GerundError
from gerund.graph import Array, Dim, DType, Shape, Symbol, Value
from gerund.graph.containers import container_of, item_dtype, kind_of
from gerund.graph.dtypes import ONNX_NUMBERS, STRING, from_onnx
from gerund.ops.core.rules import zero_of

# Exporters write these for a size without a name, so two of them need not be equal.
_PLACEHOLDERS = frozenset({"", "?", "*", "none", "null", "unk", "unknown", "dynamic"})
_LARGEST_SPARSE = 2**31


class TensorReader:
    """Turns tensors into read-only arrays, mapping those that lie in files under `folder`."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._files: dict[str, mmap.mmap | bytes] = {}

    def dense(self, tensor: onnx.TensorProto) -> Array:
        dtype = named_dtype(f"tensor {tensor.name!r}", tensor.data_type)
        try:
            if any(size < 0 for size in tensor.dims):
                raise ValueError("it has a negative size")
            if dtype == STRING:
                array = read_strings(tensor)
            elif tensor.data_location == onnx.TensorProto.EXTERNAL:
                array = self._external(tensor, dtype)
            else:
                array = numpy_helper.to_array(tensor)
        except (ValueError, TypeError, OverflowError) as error:
            raise GerundError(Code.INVALID_MODEL, f"tensor {tensor.name!r}: {error}") from error
        array.flags.writeable = False
        return array

    def sparse(self, tensor: onnx.SparseTensorProto) -> Array:
        values, indices = self.dense(tensor.values), self.dense(tensor.indices)
        try:
            if math.prod(tensor.dims) > _LARGEST_SPARSE:
                raise ValueError(f"it has more than {_LARGEST_SPARSE} elements")
            array = np.full(tuple(tensor.dims), zero_of(values.dtype))
            if indices.ndim == 2:
                indices = np.asarray(np.ravel_multi_index(tuple(indices.T), array.shape))
            array.reshape(-1)[indices] = values
        except (ValueError, IndexError, TypeError) as error:
            message = f"sparse tensor {tensor.values.name!r}: {error}"
            raise GerundError(Code.INVALID_MODEL, message) from error
        return array

    def attribute(self, attribute: AttributeProto) -> Any:
        """Any kind of attribute but a graph."""
        match attribute.type:
            case AttributeProto.INT:
                return attribute.i
            case AttributeProto.FLOAT:
                return attribute.f
            case AttributeProto.STRING:
                return _text(attribute.s)
            case AttributeProto.TENSOR:
                return self.dense(attribute.t)
            case AttributeProto.SPARSE_TENSOR:
                return self.sparse(attribute.sparse_tensor)
            case AttributeProto.INTS:
                return list(attribute.ints)
            case AttributeProto.FLOATS:
                return list(attribute.floats)
            case AttributeProto.STRINGS:
                return [_text(text) for text in attribute.strings]
        kind = AttributeProto.AttributeType.Name(attribute.type).lower()
        message = f"attribute {attribute.name!r} is of the kind {kind}, which is not supported"
        raise GerundError(Code.UNSUPPORTED, message)

    def _external(self, tensor: onnx.TensorProto, dtype: DType) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        content = self._map(location)
        count, bits = math.prod(tensor.dims), _bits(dtype)
        offset, size = int(entries.get("offset", 0)), -(-count * bits // 8)
        if int(entries.get("length", size)) not in (0, size):
            raise ValueError(f"its shape needs {size} bytes, but its length is {entries['length']}")
        if offset < 0 or offset + size > len(content):
            raise ValueError(
                f"it needs bytes {offset} to {offset + size} of {location!r}, "
                f"which has {len(content)}"
            )
        if bits < 8:
            packed = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims)
            packed.raw_data = content[offset : offset + size]
            return numpy_helper.to_array(packed)
        array = np.frombuffer(content, dtype, count, offset).reshape(tuple(tensor.dims))
        return array if array.flags.aligned else array.copy()

    def _map(self, location: str) -> mmap.mmap | bytes:
        if not is_inside_folder(location):
            raise ValueError(f"its location {location!r} is not inside the model's folder")
        if self._folder is None:
            raise ValueError(f"it lies in {location!r}; pass the model's path so that it is found")
        if location not in self._files:
            path = self._folder / location
            try:
                if not path.is_file():
                    raise ValueError(f"its weights file {str(path)!r} is missing")
                with path.open("rb") as file:
                    self._files[location] = (
                        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                        if path.stat().st_size
                        else b""
                    )
            except OSError as error:
                raise ValueError(f"cannot read {str(path)!r}: {error.strerror}") from error
        return self._files[location]


def read_strings(tensor: onnx.TensorProto) -> Array:
    """`numpy_helper.to_array` would drop each string's trailing NULs."""
    return np.array(list(map(_text, tensor.string_data)), STRING).reshape(tuple(tensor.dims))


def _text(content: bytes) -> str:
    try:
        return content.decode()
    except UnicodeDecodeError:
        raise ValueError(f"the string {content!r:.40} is not valid UTF-8") from None


def _bits(dtype: DType) -> int:
    """The width of an element in an ONNX file, where narrow types are packed."""
    digits = dtype.name.split("_")[0].lstrip("abcdefghijklmnopqrstuvwxyz")
    return min(int(digits or 8), 8 * dtype.itemsize)


def named_dtype(what: str, number: int) -> DType:
    try:
        return from_onnx(number)
    except GerundError as error:
        raise GerundError(error.code, f"{what}: {error}") from None


def require_tensor(what: str, declared: onnx.TypeProto) -> None:
    kind = declared.WhichOneof("value")
    if kind not in (None, "tensor_type"):
        name = str(kind).removesuffix("_type").replace("_", " ")
        raise GerundError(Code.UNSUPPORTED, f"{what}: the {name} type is not supported")


def declared_dtype(what: str, declared: onnx.TypeProto) -> DType:
    if declared.HasField("sequence_type"):
        return container_of("sequence", declared_dtype(what, declared.sequence_type.elem_type))
    if declared.HasField("optional_type"):
        return container_of("optional", declared_dtype(what, declared.optional_type.elem_type))
    require_tensor(what, declared)
    return named_dtype(what, declared.tensor_type.elem_type)


def declared_shape(declared: onnx.TypeProto) -> Shape | None:
    if not declared.tensor_type.HasField("shape"):
        return None
    return tuple(map(_declared_size, declared.tensor_type.shape.dim))


def _declared_size(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return dim.dim_value
    name = dim.dim_param
    if not isinstance(name, str) or name.lower() in _PLACEHOLDERS or name.lstrip("-").isdigit():
        return Symbol.unknown()
    return Symbol.named(name)


def type_proto(value: Value | None) -> onnx.TypeProto:
    if value is None or value.dtype is None:
        return onnx.TypeProto()
    if kind := kind_of(value.dtype):
        item = type_proto(Value(value.name, item_dtype(value.dtype)))
        if kind == "optional":
            return onnx.helper.make_optional_type_proto(item)
        return onnx.helper.make_sequence_type_proto(item)
    sizes = [None if isinstance(dim, Symbol) else dim for dim in value.shape or ()]
    shape = None if value.shape is None else sizes
    return onnx.helper.make_tensor_type_proto(ONNX_NUMBERS[value.dtype], shape)
