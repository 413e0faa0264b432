"""Reading tensors as people save them, and writing `.npz` files. Nothing is ever unpickled."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gerund.errors import Code, GerundError
from gerund.format.tensor_file import suffix_for, write_tensor
from gerund.graph.conversion import convert, from_json
from gerund.graph.dtypes import Array, DType

UNNAMED = ""


def read_tensors(path: Path) -> dict[str, Any]:
    """Arrays, or JSON values, by name. A file with one nameless tensor has it under `UNNAMED`."""
    reader, kind = {
        ".json": (_read_json, "JSON"),
        ".pb": (_read_tensor_proto, "an ONNX tensor"),
    }.get(path.suffix.lower(), (_read_numpy, "a .npy or .npz file of numbers or text"))
    try:
        return reader(path)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # Each library has its own assortment for a damaged file.
        # numpy takes what it does not recognise for a pickle, and offers to run it.
        reason = "" if "pickle" in str(error) else f": {error}"
        if str(error).startswith("Object arrays"):
            reason = ": it holds Python objects; save strings with .astype(str), or as JSON"
        elif reader is _read_numpy and path.suffix.lower() not in (".npy", ".npz"):
            reason = "; other inputs must be JSON in a .json file, or an ONNX tensor in a .pb"
        raise GerundError(Code.INVALID_ARGUMENT, f"{path} is not {kind}{reason}") from error


def as_input(name: str, tensor: Any, dtype: DType) -> Array:
    """One of `read_tensors`' values in the model's type."""
    if not isinstance(tensor, np.ndarray):
        return from_json(name, tensor, dtype)
    # numpy saves bfloat16 and its kin as nameless bytes.
    if dtype.kind == "V" and tensor.dtype == np.dtype((np.void, dtype.itemsize)):
        tensor = tensor.view(dtype)
    return convert(name, tensor, dtype)


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    """A member for each array, as `write_tensor` writes it."""
    # `numpy.savez` would take names such as "file" for its own arguments.
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            suffix = suffix_for(array)
            with archive.open(f"{name}{suffix}", "w", force_zip64=True) as member:
                write_tensor(member, array, suffix)


def _read_numpy(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {UNNAMED: loaded}
        tensors = {}
        for member in loaded.zip.namelist():
            if member.endswith(".json"):
                tensors[member.removesuffix(".json")] = json.loads(loaded.zip.read(member))
            else:
                tensors[member.removesuffix(".npy")] = np.asarray(loaded[member])
        return tensors


def _read_json(path: Path) -> dict[str, Any]:
    data = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    return data if isinstance(data, dict) else {UNNAMED: data}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key!r} appears twice")
        members[key] = value
    return members


def _read_tensor_proto(path: Path) -> dict[str, Any]:
    import onnx

    tensor = onnx.TensorProto.FromString(path.read_bytes())
    if tensor.data_type == onnx.TensorProto.STRING:
        return {tensor.name: np.array(list(tensor.string_data), object).reshape(tuple(tensor.dims))}
    return {tensor.name: onnx.numpy_helper.to_array(tensor, str(path.parent))}
