"""A graph as text for people to read and to diff."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gerund.graph.dims import format_shape
from gerund.graph.dtypes import Array, dtype_name
from gerund.graph.ir import Graph, Node, Value

_LARGEST_SHOWN = 8


def format_graph(graph: Graph) -> str:
    """A line for each input, constant, node and output; subgraphs and bodies are indented."""
    return "".join(f"{line}\n" for line in _lines(graph))


def _lines(graph: Graph) -> Iterator[str]:
    yield f"graph {_name(graph.name)}"
    for value in graph.inputs:
        default = graph.defaults.get(value.name)
        yield f"  input {_declare(value)}" + ("" if default is None else f" = {_array(default)}")
    for value in graph.values():
        if value.constant is not None:
            yield f"  constant {_declare(value)} = {_array(value.constant)}"
    for node in graph.nodes():
        yield f"  {_node(node)}"
        nested = {key: inner for key, inner in node.attrs.items() if isinstance(inner, Graph)}
        for key, inner in (nested | ({"body": node.body} if node.body else {})).items():
            first, *rest = _lines(inner)
            yield f"    {_name(key)}: {first}"
            yield from (f"    {line}" for line in rest)
    for name, value in graph.outputs.items():
        yield f"  output {_name(name)} = {_name(value.name)}"


def _node(node: Node) -> str:
    outputs = ", ".join(_declare(value) if value else "_" for value in node.outputs)
    arguments = [_name(value.name) if value else "_" for value in node.inputs]
    arguments += [
        f"{_name(key)}={_setting(setting)}"
        for key, setting in node.attrs.items()
        if not isinstance(setting, Graph)
    ]
    op_type = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    text = f"{outputs} = {_name(op_type)}({', '.join(arguments)})  # {_name(node.name)}"
    if node.control_inputs:
        text += f", after {', '.join(_name(earlier.name) for earlier in node.control_inputs)}"
    return text


def _declare(value: Value) -> str:
    dtype = "?" if value.dtype is None else dtype_name(value.dtype)
    text = f"{_name(value.name)}: {dtype}{_name(format_shape(value.shape))}"
    return f"{text} (also {', '.join(map(_name, value.aliases))})" if value.aliases else text


def _setting(setting: Any) -> str:
    if isinstance(setting, np.ndarray):
        return f"{dtype_name(setting.dtype)}{format_shape(setting.shape)} {_array(setting)}"
    return repr(setting)


def _array(array: Array) -> str:
    return str(array.tolist()) if 0 < array.size <= _LARGEST_SHOWN else f"<{array.nbytes} bytes>"


def _name(name: str) -> str:
    return name if name and name.isprintable() else repr(name)
