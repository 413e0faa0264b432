"""The inside of one fold, as boxes and edges."""

from collections.abc import Iterator, Sequence
from itertools import islice

from gerund.wire.codec import Fields
from gerund.wire.outline import OutlineTensor
from gerund.wire.records import INPUT
from gerund_client.cli.text import counted
from gerund_client.ui.atlas import Atlas
from gerund_client.ui.folding import SHAPES, Fold, operators_in, relative
from gerund_client.ui.layout import arrange

# A child of the fold, or with "from" or "to" something outside it.
_Item = tuple[str, Fold | int]

# Of the boxes outside the fold that it reads from, and of those that read from it.
_MOST_NEIGHBOURS = 4


class Level:
    def __init__(self, atlas: Atlas, fold: Fold) -> None:
        self.atlas, self.fold = atlas, fold
        self._lineage = fold.lineage()
        holders = {n: child for child in fold.children for n in operators_in(child)}
        links = dict.fromkeys(self._links(holders))
        before = _first(source for source, _ in links if source[0] == "from")
        after = _first(target for _, target in links if target[0] == "to")
        items = [*before, *(("", child) for child in fold.children), *after]
        numbers = {item: number for number, item in enumerate(items)}
        edges = [(numbers[a], numbers[b]) for a, b in links if a in numbers and b in numbers]
        # Shapes are read from all over a level, and go back to it.
        aside = {n for n, (_, c) in enumerate(items) if isinstance(c, Fold) and c.title == SHAPES}
        layout = arrange(len(items), [edge for edge in edges if aside.isdisjoint(edge)])
        # The fold's own children, by the numbers of their boxes.
        self.children = {numbers["", child]: child for child in fold.children}
        self.drawing: Fields = {
            "fold": fold.id,
            "trail": [{"fold": outer.id, "label": outer.label} for outer in self._lineage[1:]],
            "boxes": [
                self._box(*item) | {"x": x, "y": y}
                for item, (x, y) in zip(items, layout.places, strict=True)
            ],
            "has_floats": any(
                "float" in t.dtype for c in fold.children for t in self.tensors_of(c)
            ),
            "edges": [{"from": a, "to": b, "bends": layout.routes.get((a, b))} for a, b in edges],
        }

    def tensors_of(self, child: Fold | int) -> list[OutlineTensor]:
        """Those that colour its box. What fusion hid is recomputed only if it has its own box."""
        atlas = self.atlas
        if isinstance(child, int):
            return [t for t in atlas.outputs(child) if t.kind in ("stored", "hidden")]
        # The inputs in a fold are mostly a decoder's caches, which are large.
        makers = (number for number in child.operators if atlas.operators[number].op_type != INPUT)
        return [t for number in makers for t in atlas.outputs(number) if t.kind == "stored"]

    def _links(self, holders: dict[int, Fold | int]) -> Iterator[tuple[_Item, _Item]]:
        atlas = self.atlas
        for number, child in holders.items():
            op = atlas.operators[number]
            for source in (atlas.producers[t] for t in op.inputs if t in atlas.producers):
                if source not in holders:
                    yield ("from", self._box_around(source)), ("", child)
                elif holders[source] != child:
                    yield ("", holders[source]), ("", child)
            for reader in (n for t in op.outputs for n in atlas.readers.get(t, ())):
                if reader not in holders:
                    yield ("", child), ("to", self._box_around(reader))

    def _box_around(self, number: int) -> Fold | int:
        """The largest thing that holds an operator, and not this level."""
        lineage = self.atlas.homes[number].lineage()
        return next((fold for fold in lineage if fold not in self._lineage), number)

    def _box(self, side: str, child: Fold | int) -> Fields:
        if isinstance(child, Fold):
            box = {"kind": "fold", "to": {"fold": child.id}, "name": child.title or child.module}
            box |= {"title": child.label, "detail": counted(len(child.operators), "operator")}
        else:
            box = self._operator_box(child)
        if side:
            detail = "feeds this level" if side == "from" else "reads this level"
            return box | {"kind": "outside", "detail": detail, "task": None}
        return box

    def _operator_box(self, number: int) -> Fields:
        op = self.atlas.operators[number]
        box: Fields = {"to": {"op": self.atlas.keys[number]}, "name": op.name, "task": op.task}
        if op.op_type == INPUT:
            return box | {"kind": "input", "title": op.name, "detail": "input"}
        served = (tensor.name for tensor in self.atlas.outputs(number) if tensor.is_output)
        detail = next((f"→ {name}" for name in served), relative(op.module, self.fold.module))
        return box | {
            "kind": "operator" if op.task else "free",
            "title": op.op_type,
            "detail": detail or op.name.rpartition("/")[2],
        }


def _first(items: Iterator[_Item]) -> Sequence[_Item]:
    return list(islice(dict.fromkeys(items), _MOST_NEIGHBOURS))
