"""Writes the `generated` folders: code for each .proto here, and ONNX's operator signatures."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc
from onnx import TensorProto, defs

PROTOS = Path(__file__).resolve().parent
ROOT = PROTOS.parent
FORMAT = ROOT / "gerund/format/generated"
GRPC = ROOT / "daemon/gerund_daemon/frontends/grpc/generated"


def describe_input(formal: defs.OpSchema.FormalParameter) -> dict[str, object]:
    described: dict[str, object] = {"name": formal.name}
    if formal.is_homogeneous:
        described["group"] = formal.type_str
    if formal.option == defs.OpSchema.FormalParameterOption.Optional:
        described["optional"] = True
    names = [t.removeprefix("tensor(")[:-1] for t in formal.types if t.startswith("tensor(")]
    if names and all("int" in name or name == "bool" for name in names):
        described["dtypes"] = sorted(TensorProto.DataType.Value(name.upper()) for name in names)
    return described


def signatures() -> str:
    """A line for each version of an operator that changed its signature."""
    schemas = defs.get_all_schemas_with_history()
    lines, previous = [], None
    for schema in sorted(schemas, key=lambda s: (s.domain, s.name, s.since_version)):
        attributes = sorted(schema.attributes.items())
        signature = {
            "operator": [schema.domain, schema.name],
            "input_counts": [schema.min_input, schema.max_input],
            "output_counts": [schema.min_output, schema.max_output],
            "inputs": [describe_input(formal) for formal in schema.inputs],
            "attributes": {name: attribute.type.name.lower() for name, attribute in attributes},
            "required": [name for name, attribute in attributes if attribute.required],
        }
        if signature != previous:
            lines.append(json.dumps({"since": schema.since_version, **signature}))
        previous = signature
    return "[\n" + ",\n".join(lines) + "\n]\n"


def package(target: Path, import_root: Path, *names: str) -> dict[Path, str]:
    with tempfile.TemporaryDirectory() as folder:
        # Protobuf's pool is shared by the process and keyed by path, so ours get a folder.
        prefix = target.relative_to(import_root)
        sources = [f"{prefix}/{name}.proto" for name in names]
        search = f"--proto_path={prefix}={PROTOS}"
        if protoc.main(
            ["protoc", search, f"--python_out={folder}", f"--pyi_out={folder}", *sources]
        ):
            sys.exit("protoc failed")
        files = {target / path.name: path.read_text() for path in Path(folder).rglob("*.py*")}
    return files | {target / "__init__.py": '"""Written by protos/generate.py; do not edit."""\n'}


def generate() -> dict[Path, str]:
    return {
        **package(FORMAT, ROOT, "ascend_dump", "gem"),
        FORMAT / "signatures.json": signatures(),
        **package(GRPC, ROOT / "daemon", "inference"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if a file is out of date")
    check = parser.parse_args().check
    wanted = generate()
    present = {path: path.read_text() for folder in (FORMAT, GRPC) for path in folder.glob("*.*")}
    stale = sorted(path for path in wanted | present if wanted.get(path) != present.get(path))
    if check and stale:
        names = ", ".join(path.name for path in stale)
        sys.exit(f"out of date: {names}; run python protos/generate.py")
    for path in stale:
        if path in wanted:
            path.write_text(wanted[path])
        else:
            path.unlink()


if __name__ == "__main__":
    main()
