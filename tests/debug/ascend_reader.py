"""Reads an Ascend dump file from the format's description, with none of Gerund's code."""

import struct

import numpy as np

DATA_TYPES = {1: "float32", 2: "float16", 7: "int32", 8: "int64", 11: "bool"}


def varint(data, at):
    value = shift = 0
    while True:
        value |= (data[at] & 127) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 128:
            return value, at


def message(data):
    """Each field number's values: ints, or bytes for what has a length."""
    fields, at = {}, 0
    while at < len(data):
        key, at = varint(data, at)
        value, at = varint(data, at)
        if key & 7 == 2:
            value, at = data[at : at + value], at + value
        fields.setdefault(key >> 3, []).append(value)
    return fields


def dimensions(shape):
    packed, at, sizes = b"".join(message(shape).get(1, [])), 0, []
    while at < len(packed):
        size, at = varint(packed, at)
        sizes.append(size)
    return sizes


def read_ascend(path):
    data = path.read_bytes()
    (length,) = struct.unpack_from("<Q", data)
    header, at = message(data[8 : 8 + length]), 8 + length
    assert header[1] == [b"2.0"]
    found = {"op_name": header[6][0].decode(), "time": header[2][0]}
    for kind, number, size_field in (("inputs", 4, 5), ("outputs", 3, 6), ("buffers", 5, 3)):
        found[kind] = []
        for tensor in map(message, header.get(number, [])):
            size = tensor.get(size_field, [0])[0]
            content, at = data[at : at + size], at + size
            if kind != "buffers":
                array = np.frombuffer(content, DATA_TYPES[tensor[1][0]])
                content = array.reshape(dimensions(tensor[3][0]))
            if kind == "outputs":
                assert message(tensor[4][0])[1] == header[6]
            found[kind].append(content)
    assert at == len(data)
    return found
