"""Writes gerund/format/generated/: code for each .proto here, and ONNX's operator signatures."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc
from onnx import TensorProto, defs

PROTOS = Path(__file__).resolve().parent
GENERATED = PROTOS.parent / "gerund" / "format" / "generated"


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


def generate() -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        # Protobuf's pool is shared by the process and keyed by path, so ours get a folder.
        sources = [f"gerund/format/generated/{path.name}" for path in PROTOS.glob("*.proto")]
        search = f"--proto_path=gerund/format/generated={PROTOS}"
        if protoc.main(
            ["protoc", search, f"--python_out={folder}", f"--pyi_out={folder}", *sources]
        ):
            sys.exit("protoc failed")
        files = {path.name: path.read_text() for path in Path(folder).rglob("*.py*")}
    return files | {
        "__init__.py": '"""Written by protos/generate.py; do not edit."""\n',
        "signatures.json": signatures(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if a file is out of date")
    check = parser.parse_args().check
    wanted = generate()
    present = {path.name: path.read_text() for path in GENERATED.glob("*.*")}
    stale = sorted(name for name in wanted | present if wanted.get(name) != present.get(name))
    if check and stale:
        sys.exit(f"out of date: {', '.join(stale)}; run python protos/generate.py")
    for name in stale:
        if name in wanted:
            (GENERATED / name).write_text(wanted[name])
        else:
            (GENERATED / name).unlink()


if __name__ == "__main__":
    main()
