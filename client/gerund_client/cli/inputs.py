"""The options that say what a model is run on."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import click

from gerund.errors import Code, GerundError
from gerund.format.recording import Recording
from gerund.graph.dtypes import Array, dtype_named
from gerund.runtime.api import TensorSpec
from gerund_client.cli.parameters import FILE, Shapes, ShapesType, merged
from gerund_client.cli.random_inputs import random_inputs
from gerund_client.cli.tensor_files import UNNAMED, as_input, read_tensors
from gerund_client.cli.text import shape_text


@dataclass(frozen=True, slots=True)
class InputSources:
    singles: Sequence[str]
    bundles: Sequence[Path]
    random: bool
    shapes: Shapes
    seed: int
    # How this command can be given an input that is missing.
    advice: str = "use -i NAME=FILE, --inputs FILE or --random"

    @property
    def given(self) -> bool:
        return bool(self.singles or self.bundles or self.random)

    def read(self, specs: Sequence[TensorSpec]) -> dict[str, Array]:
        """The first request of `read_all`."""
        return next(self.read_all(specs))

    def read_all(self, specs: Sequence[TensorSpec]) -> Iterator[dict[str, Array]]:
        """Each request of the recordings, or else one. `-i` overrides `--inputs`.

        The arrays are for a model with these inputs, in its types.
        """
        files = [path for path in self.bundles if not path.is_dir()]
        recordings = [Recording(path) for path in self.bundles if path.is_dir()]
        tensors = _once(item for path in files for item in _read_bundle(path, specs))
        if not recordings:
            yield self._completed(tensors, specs)
        for exchange in chain.from_iterable(recordings):
            yield self._completed({**exchange.inputs, **tensors}, specs)

    def _completed(self, tensors: dict[str, Any], specs: Sequence[TensorSpec]) -> dict[str, Array]:
        by_name = {spec.name: spec for spec in specs}
        tensors |= _once(_read_single(text, specs) for text in self.singles)
        if unknown := [name for name in [*tensors, *self.shapes] if name not in by_name]:
            raise _invalid(f"the model has no input {_quoted(unknown)}; it takes {_wanted(specs)}")
        arrays = {
            name: as_input(name, tensor, dtype_named(by_name[name].dtype))
            for name, tensor in tensors.items()
        }
        if self.random:
            arrays |= random_inputs(specs, arrays, self.shapes, self.seed)
        if missing := [spec for spec in specs if spec.name not in arrays and not spec.optional]:
            raise _invalid(f"no value for {_wanted(missing)}; {self.advice}")
        return arrays


def input_options(callback: Callable[..., Any]) -> Callable[..., Any]:
    """Add the input options; the callback gets them as `sources: InputSources`."""

    @click.option(
        "-i",
        "--input",
        "singles",
        multiple=True,
        type=click.Path(readable=False),
        metavar="INPUT=FILE",
        help="One input from a .npy, .pb or .json file.",
    )
    @click.option(
        "--inputs",
        "bundles",
        multiple=True,
        type=FILE,
        metavar="FILE|DIR",
        help="Inputs by name from a .npz or .json file, or a recording.",
    )
    @click.option("--random", is_flag=True, help="Make up the inputs that are not given.")
    @click.option(
        "--shape", "shapes", multiple=True, type=ShapesType(), help="--random, with these shapes."
    )
    @click.option(
        "--seed",
        type=click.IntRange(min=0),
        default=0,
        metavar="N",
        help="Seeds --random, and random operators outside the daemon.",
    )
    @functools.wraps(callback)
    def gather(
        *arguments: Any,
        singles: Sequence[str],
        bundles: Sequence[Path],
        random: bool,
        shapes: Sequence[Shapes],
        seed: int,
        **options: Any,
    ) -> Any:
        sources = InputSources(singles, bundles, random or bool(shapes), merged(shapes), seed)
        return callback(*arguments, sources=sources, **options)

    return gather


def _read_bundle(path: Path, specs: Sequence[TensorSpec]) -> Iterator[tuple[str, Any]]:
    for name, tensor in read_tensors(path).items():
        yield (_only_input(path, specs) if name == UNNAMED else name), tensor


def _read_single(text: str, specs: Sequence[TensorSpec]) -> tuple[str, Any]:
    # Names and paths may both hold "=".
    names = [spec.name for spec in specs if text.startswith(f"{spec.name}=")]
    if not names and ("=" not in text or Path(text).exists()):
        name, path = None, Path(text)
    else:
        name = max(names, key=len, default=text.partition("=")[0])
        # The shell does not expand a "~" that follows some names.
        path = Path(text[len(name) + 1 :]).expanduser()
    tensors = read_tensors(path)
    if name is not None and name in tensors:
        return name, tensors[name]
    if len(tensors) != 1:
        held = _quoted(list(tensors)) or "nothing"
        raise _invalid(f"{path} holds {held}, but -i takes one tensor; try --inputs")
    ((own_name, tensor),) = tensors.items()
    if name is None:
        name = own_name if any(own_name == s.name for s in specs) else _only_input(path, specs)
    return name, tensor


def _only_input(path: Path, specs: Sequence[TensorSpec]) -> str:
    required = [spec for spec in specs if not spec.optional] or specs
    if len(required) != 1:
        raise _invalid(
            f"say which input {path} is, with -i NAME=FILE; the model takes {_wanted(specs)}"
        )
    return required[0].name


def _once(items: Iterator[tuple[str, Any]]) -> dict[str, Any]:
    tensors = {}
    for name, tensor in items:
        if name in tensors:
            raise _invalid(f"input {name!r} is given twice")
        tensors[name] = tensor
    return tensors


def _wanted(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(f"{s.name!r} ({s.dtype} {shape_text(s.shape)})" for s in specs) or "none"


def _quoted(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))


def _invalid(message: str) -> GerundError:
    return GerundError(Code.INVALID_ARGUMENT, message)
