"""An input's typed contents."""

from types import MappingProxyType

import numpy as np

from gerund.graph.dtypes import Array, DType
from gerund.wire.strings import as_strings
from gerund_daemon.frontends.grpc.generated import inference_pb2 as pb
from gerund_daemon.frontends.inference_protocol.datatypes import shaped
from gerund_daemon.frontends.inference_protocol.requests import invalid

# The field that each datatype travels in.
_FIELDS = MappingProxyType(
    {
        "BOOL": "bool_contents",
        **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
        "INT64": "int64_contents",
        **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
        "UINT64": "uint64_contents",
        "FP32": "fp32_contents",
        "FP64": "fp64_contents",
        "BYTES": "bytes_contents",
    }
)
# The trio loop gets a turn between runs of this many values.
_VALUES_PER_STEP = 4096


def from_contents(tensor: pb.Tensor, dtype: DType) -> Array:
    name, datatype = tensor.name, tensor.datatype
    field = _FIELDS.get(datatype)
    if field is None:
        raise invalid(f"input {name!r} is {datatype}, which travels only in raw_input_contents")
    for filled, _ in tensor.contents.ListFields():
        if filled.name != field:
            raise invalid(f"input {name!r} is {datatype}, so it takes {field}, not {filled.name}")
    given = getattr(tensor.contents, field)
    values = np.empty(len(given), dtype)
    try:
        for start in range(0, len(given), _VALUES_PER_STEP):
            step = slice(start, start + _VALUES_PER_STEP)
            values[step] = np.array(given[step], dtype)
    except OverflowError as error:
        raise invalid(f"input {name!r} is {datatype}: {error}") from None
    values = shaped(name, values, tensor.shape[:])
    return as_strings(f"input {name!r}", values) if datatype == "BYTES" else values
