"""Reading tensors as people save them, and writing `.npz` files. Nothing is ever unpickled."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gerund.errors import Code, GerundError
from gerund.graph.conversion import convert, from_json, widened
from gerund.graph.dtypes import Array, DType

UNNAMED = ""


def read_tensors(path: Path) -> dict[str, Any]:
    """Arrays, or JSON values, by name. A file with one nameless tensor has it under `UNNAMED`."""
    reader, kind = {
        ".json": (_read_json, "JSON"),
        ".pb": (_read_tensor_proto, "an ONNX tensor"),
    }.get(path.suffix.lower(), (_read_numpy, "a .npy or .npz file of numbers"))
    try:
        return reader(path)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # Each library has its own assortment for a damaged file.
        # numpy takes what it does not recognise for a pickle, and offers to run it.
        reason = "" if "pickle" in str(error) else f": {error}"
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
    """Types that numpy cannot read back are widened exactly: bfloat16 to float32."""
    # `numpy.savez` would take names such as "file" for its own arguments.
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, widened(array), allow_pickle=False)


def _read_numpy(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {UNNAMED: loaded}
        return {
            member.removesuffix(".npy"): np.asarray(loaded[member])
            for member in loaded.zip.namelist()
        }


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
    return {tensor.name: onnx.numpy_helper.to_array(tensor, str(path.parent))}
