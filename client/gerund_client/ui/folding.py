"""Nests a model's operators by module, so that no level has too many boxes to read."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from gerund.wire.outline import Outline
from gerund.wire.records import INPUT

Path = tuple[str, ...]

SHAPES = "shape arithmetic"
_MOST_BOXES = 64
_SHORTEST_RUN = 24
# A module of so few operators, such as a Linear, is shown as those operators.
_TOO_FEW_TO_FOLD = 3
# Beyond this, as with a decoder's pasts, an input lies in the module that reads it.
_MOST_INPUTS_ON_TOP = 8
_DEEPEST = 24


@dataclass(eq=False, slots=True)
class Fold:
    """A module, a loop's body or a part of a level. Operators are places in the outline."""

    id: str
    # What the labels of its children leave out.
    module: str
    children: list[Fold | int] = field(default_factory=list)
    # All that are inside it, at any depth, in the order of the graph.
    operators: list[int] = field(default_factory=list)
    parent: Fold | None = None
    # Of one that the model does not name: a run, or the arithmetic on shapes.
    title: str = ""

    @property
    def label(self) -> str:
        return self.title or relative(self.module, self.parent.module if self.parent else "")

    def lineage(self) -> list[Fold]:
        """From the whole model down to this one."""
        return [*self.parent.lineage(), self] if self.parent else [self]

    def family(self) -> Iterator[Fold]:
        yield self
        for child in self.children:
            if isinstance(child, Fold):
                yield from child.family()


class _Roles(NamedTuple):
    """What decides where an operator's box goes in its level."""

    # By operator: its own number, or that of the reader that it stays beside.
    places: list[int]
    top_inputs: set[int]
    arithmetic: set[int]


def relative(module: str, outer: str) -> str:
    return "" if module == outer else module.removeprefix(f"{outer}.")


def operators_in(child: Fold | int) -> Sequence[int]:
    return child.operators if isinstance(child, Fold) else (child,)


def fold_model(outline: Outline) -> Fold:
    folds: dict[Path, Fold] = {(): Fold("", "")}
    inputs = {number for number, op in enumerate(outline.operators) if op.op_type == INPUT}
    on_top = inputs if len(inputs) <= _MOST_INPUTS_ON_TOP else set()
    followers = _followers(outline, inputs - on_top)
    for number, path in enumerate(_paths(outline, followers)):
        for depth in range(len(path) + 1):
            if (part := path[:depth]) not in folds:
                folds[part] = Fold(".".join(part), ".".join(part))
                folds[part[:-1]].children.append(folds[part])
            folds[part].operators.append(number)
        folds[path].children.append(number)
    places = list(range(len(outline.operators)))
    for number, readers in followers.items():
        places[number] = min((places[reader] for reader in readers), default=number)
    _tidy(folds[()], _Roles(places, on_top, _shape_arithmetic(outline)))
    return folds[()]


def _followers(outline: Outline, inputs: set[int]) -> dict[int, list[int]]:
    """These inputs and the operators on weights alone, from the last, each with its readers.

    A file may list them all first, as a quantiser does, but they belong where they are read.
    """
    fixed = {number for number, tensor in enumerate(outline.tensors) if tensor.kind == "weight"}
    readers: dict[int, list[int]] = {}
    makers: dict[int, int] = {}
    for number, op in enumerate(outline.operators):
        for tensor in makers.keys() & op.inputs:
            readers[makers[tensor]].append(number)
        if is_fixed := op.op_type != INPUT and op.holder is None and fixed.issuperset(op.inputs):
            fixed.update(op.outputs)
        if is_fixed or number in inputs:
            readers[number] = []
            makers.update(dict.fromkeys(op.outputs, number))
    return dict(reversed(readers.items()))


def _paths(outline: Outline, followers: dict[int, list[int]]) -> list[Path]:
    operators = outline.operators
    # An item of a list keeps the list's name, as in `layer.3`.
    paths = [
        tuple(re.split(r"\.(?!\d+(?:\.|$))", op.module, maxsplit=_DEEPEST)) for op in operators
    ]
    own = [tuple(filter(None, path)) for path in paths]
    paths = own.copy()
    # A holder comes after its body.
    for number in reversed(range(len(operators))):
        if (holder := operators[number].holder) is not None:
            shared = len(_common_start([own[number], own[holder]]))
            body = f"body of {operators[holder].name}"
            paths[number] = (*paths[holder], body, *own[number][shared:])[:_DEEPEST]
    for number, readers in followers.items():
        paths[number] = paths[number] or _common_start([paths[reader] for reader in readers])
    return paths


def _common_start(paths: Sequence[Path]) -> Path:
    alike = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return tuple(parts[0] for parts in alike)


def _shape_arithmetic(outline: Outline) -> set[int]:
    """The operators that only work out sizes. They are half of many exports, and cost nothing."""
    found = set()
    fixed = {number for number, tensor in enumerate(outline.tensors) if tensor.kind == "weight"}
    sizes: set[int] = set()
    for number, op in enumerate(outline.operators):
        read = set(op.inputs) - fixed
        if op.task is None and (op.op_type in ("Shape", "Size") or (read and read <= sizes)):
            found.add(number)
            sizes.update(op.outputs)
    return found


def _tidy(fold: Fold, roles: _Roles) -> None:
    def place(child: Fold | int) -> tuple[int, int]:
        return max((roles.places[number], number) for number in operators_in(child))

    arithmetic = roles.arithmetic
    children: list[Fold | int] = []
    for child in fold.children:
        if isinstance(child, Fold):
            _tidy(child, roles)
        is_small = len(operators_in(child)) <= _TOO_FEW_TO_FOLD
        children += operators_in(child) if is_small else [child]
    # A module that is most of this one, as an encoder is, would hide all that matters.
    while children and isinstance(main := max(children, key=_size), Fold):
        opened = [*(child for child in children if child is not main), *_uncut(main)]
        is_crowded = sum(child not in arithmetic for child in opened) >= _MOST_BOXES
        if 2 * _size(main) <= _size(fold) or (len(children) > 1 and is_crowded):
            break
        if len(children) == 1 and fold.id:
            fold.module = main.module
        children = opened
    children.sort(key=place)
    # These two are read from all over the level, so they would tangle its runs.
    inputs = [child for child in children if child in roles.top_inputs]
    shapes: list[Fold | int] = [child for child in children if child in arithmetic]
    if _TOO_FEW_TO_FOLD < len(shapes) < len(children):
        children = [child for child in children if child not in arithmetic]
        shapes = [_unnamed(f"{fold.id}:shapes", fold, SHAPES, shapes, 0)]
    else:
        shapes = []
    children = [child for child in children if child not in roles.top_inputs]
    room = _MOST_BOXES - len(inputs) - len(shapes)
    _adopt(fold, [*inputs, *_runs(fold, children, 0, room), *shapes])


def _size(child: Fold | int) -> int:
    return len(operators_in(child))


def _uncut(fold: Fold) -> Iterator[Fold | int]:
    for child in fold.children:
        if isinstance(child, Fold) and child.title:
            yield from _uncut(child)
        else:
            yield child


def _runs(fold: Fold, children: list[Fold | int], offset: int, room: int) -> list[Fold | int]:
    """Too many are cut into runs. `offset` is their place in the level that was cut."""
    if len(children) <= room:
        return children
    length = math.ceil(len(children) / min(room, len(children) // _SHORTEST_RUN))
    runs: list[Fold | int] = []
    for start in range(0, len(children), length):
        run = children[start : start + length]
        first, last = offset + start + 1, offset + start + len(run)
        title = f"part {first:,} to {last:,}"
        runs.append(_unnamed(f"{fold.id}:{first}-{last}", fold, title, run, first - 1))
    return runs


def _adopt(fold: Fold, children: list[Fold | int]) -> None:
    fold.children = children
    for child in children:
        if isinstance(child, Fold):
            child.parent = fold


def _unnamed(key: str, whole: Fold, title: str, children: list[Fold | int], offset: int) -> Fold:
    operators = sorted(number for child in children for number in operators_in(child))
    fold = Fold(key, whole.module, [], operators, title=title)
    _adopt(fold, _runs(fold, children, offset, _MOST_BOXES))
    return fold
