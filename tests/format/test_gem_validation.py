"""Files whose checksum is right and whose content is not."""

from contextlib import suppress
from pathlib import Path
from random import Random

import numpy as np
import pytest

from gerund.errors import GerundError
from gerund.format import read_gem
from gerund.graph.text import format_graph
from tests.compiler.support import floats, refusal, run
from tests.format.sample import seal, split

CONTENT = Path(__file__).with_name("version-1.gem").read_bytes()
SEEDS = range(200)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("validation") / "model.gem"


def store(path, content):
    # An earlier model may still map the old file.
    path.unlink(missing_ok=True)
    path.write_bytes(content)
    return path


def edited(path, edit):
    header, weights = split(CONTENT)
    edit(header, {node.op_type: node for node in header.graphs[header.optimised].nodes})
    return store(path, seal(header.SerializeToString(), weights))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda h, n: setattr(h.tensors[0], "offset", 2**40), "past the end"),
        (lambda h, n: setattr(h.tensors[0], "offset", 4), "misaligned"),
        (lambda h, n: h.tensors[0].sizes.append(2**62), "past the end"),
        (lambda h, n: setattr(h.tensors[0], "dtype", 99), "number 99 is not supported"),
        (lambda h, n: setattr(h, "source", h.optimised), "used twice"),
        (lambda h, n: setattr(n["If"].attributes[1].setting, "graph", h.optimised), "out of order"),
        (lambda h, n: setattr(n["If"].attributes[0].setting, "integer", 0), "takes at most 1"),
        (lambda h, n: n["MatMul"].inputs.append(999), "refers to value 999"),
        (lambda h, n: n["MatMul"].inputs.append(n["Pad"].outputs[0]), "no earlier node computes"),
        (lambda h, n: n["MatMul"].control_inputs.append(5), "refers to earlier node 5"),
        (lambda h, n: n["MatMul"].inputs.pop(), "takes at least 2"),
        (lambda h, n: n["Pad"].outputs.append(n["MatMul"].outputs[0]), "already exists"),
        (lambda h, n: n["Assign"].inputs.reverse(), "not a variable"),
        (lambda h, n: n["Variable"].attributes.pop(), "lacks its attribute initial"),
        (lambda h, n: setattr(n["LeakyRelu"].attributes[0].setting, "text", "a"), "to be float"),
        (lambda h, n: setattr(n["Pad"], "op_type", "Relayout"), "unsupported operator"),
        (lambda h, n: setattr(n["Pad"], "opset", 999), "has opset 999"),
        (lambda h, n: setattr(h.graphs[h.optimised].values[0], "dtype", 7), "int64"),
        (lambda h, n: h.shapes[0].inputs[0].sizes.append(3), "got [2, 2, 3]"),
        (lambda h, n: h.graphs[h.source].outputs.pop(), "differ in their inputs or outputs"),
    ],
)
def test_contradictions_are_named(path, edit, message):
    assert message in refusal(read_gem, edited(path, edit))


def test_stored_types_are_not_trusted(path):
    def lie(header, nodes):
        value = header.graphs[header.optimised].values[nodes["MatMul"].outputs[0]]
        value.dtype, value.shape.dimensions[1].size = 2, 1

    text = format_graph(read_gem(edited(path, lie)).graph)
    assert "MatMul: float32[batch, 2] = MatMul" in text


def test_any_changed_byte_is_noticed(path):
    random = Random(0)
    # All of the fixed fields at the start, and a sample of the rest.
    for position in (*range(64), *random.sample(range(len(CONTENT)), len(SEEDS))):
        content = bytearray(CONTENT)
        content[position] ^= random.randint(1, 255)
        with pytest.raises(GerundError):
            read_gem(store(path, content))


def read_and_run(path):
    """Anything but an answer or a typed error fails the test."""
    with suppress(GerundError):
        run(read_gem(path), {"x": floats([1, 2]), "flip": np.array(True)})


def with_changed_bytes(header, random):
    raw = bytearray(header.SerializeToString())
    for _ in range(random.randint(1, 3)):
        raw[random.randrange(len(raw))] = random.randrange(256)
    return bytes(raw)


def fields(message):
    """Each field that is set, at any depth, with the message that has it."""
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for inner in value if field.is_repeated else [value]:
                yield from fields(inner)


def with_changed_fields(header, random):
    words = ["", "x", "Loop", "Scan", "Add", "Assign", "Variable", "Conv", "Cast", "captures", "to"]
    for message, field in random.sample(list(fields(header)), random.randint(1, 2)):
        value = getattr(message, field.name)
        number = random.choice([0, 1, 2, 3, 5, 7, 9, 12, 64, 2**31 - 1])
        if field.is_repeated and random.random() < 0.5:
            random.choice([value.pop, value.reverse, lambda v=value: v.append(v[0])])()
        elif field.message_type or isinstance(value, float):
            message.ClearField(field.name)
        else:
            new = random.choice(words) if field.type == field.TYPE_STRING else number
            if field.is_repeated:
                value[random.randrange(len(value))] = new
            else:
                setattr(message, field.name, new)
    return header.SerializeToString()


@pytest.mark.parametrize("changed", [with_changed_bytes, with_changed_fields])
def test_a_changed_header_gives_typed_errors(path, changed):
    for seed in SEEDS:
        header, weights = split(CONTENT)
        read_and_run(store(path, seal(changed(header, Random(seed)), weights)))
