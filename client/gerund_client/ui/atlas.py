"""One model's graph, indexed for the page: who makes and reads each tensor, and where they lie."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice

from gerund.wire.codec import Fields
from gerund.wire.outline import Outline, OutlineTensor
from gerund.wire.records import INPUT
from gerund_client.cli.text import counted, shape_text
from gerund_client.ui.folding import fold_model

_MOST_MATCHES = 40
_REARRANGING = ("Flatten", "Reshape", "Shape", "Transpose")


class Atlas:
    """Operators and tensors are places in the outline. The page knows an operator by its key."""

    def __init__(self, outline: Outline) -> None:
        self.outline = outline
        self.operators, self.tensors = outline.operators, outline.tensors
        self.root = fold_model(outline)
        self.folds = {fold.id: fold for fold in self.root.family()}
        self.homes = {
            child: fold
            for fold in self.root.family()
            for child in fold.children
            if isinstance(child, int)
        }
        self.keys = _keys(outline)
        self.by_key = {key: number for number, key in enumerate(self.keys)}
        self.producers: dict[int, int] = {}
        self.readers: dict[int, list[int]] = defaultdict(list)
        self.members: dict[str, list[int]] = defaultdict(list)
        # The names of the tensors that have channels, as a convolution's do.
        self.images: set[str] = set()
        for number, op in enumerate(self.operators):
            self.producers.update(dict.fromkeys(op.outputs, number))
            for tensor in dict.fromkeys(op.inputs):
                self.readers[tensor].append(number)
            if op.op_type.endswith(("Conv", "ConvInteger", "ConvTranspose")):
                self.images.update(self.tensors[t].name for t in (*op.inputs[:1], *op.outputs))
            elif op.op_type not in _REARRANGING and self._reads_image(number):
                self.images.update(tensor.name for tensor in self.outputs(number))
            if op.task:
                self.members[op.task].append(number)

    def outputs(self, number: int) -> list[OutlineTensor]:
        return [self.tensors[tensor] for tensor in self.operators[number].outputs]

    def main_operator(self, task: str) -> int:
        """The one that a task's time counts under."""
        members = self.members[task]
        return next((n for n in members if self.operators[n].name == task), members[-1])

    def describe(self, number: int) -> Fields:
        op = self.operators[number]
        fused = [n for n in self.members.get(op.task or "", ()) if n != number]

        def tensor(place: int, neighbours: list[int]) -> Fields:
            name, dtype, shape, kind, _ = self.tensors[place]
            links = list(map(self._link, neighbours[:_MOST_MATCHES]))
            return {"name": name, "type": dtype + shape_text(shape), "kind": kind, "links": links}

        return self._link(number) | {
            "name": op.name,
            "module": op.module,
            "source": op.source,
            "runs": self._how_it_runs(number),
            "fused": list(map(self._link, fused)),
            "inputs": [
                tensor(t, [self.producers[t]] if t in self.producers else []) for t in op.inputs
            ],
            "outputs": [tensor(t, self.readers.get(t, [])) for t in op.outputs],
        }

    def search(self, text: str) -> list[Fields]:
        """Folds, and then operators, that have all of the words."""
        words = text.casefold().split()
        found = (
            match
            for about, match in self._searchable()
            if all(word in about.casefold() for word in words)
        )
        return list(islice(found, _MOST_MATCHES)) if words else []

    def _searchable(self) -> Iterator[tuple[str, Fields]]:
        for fold in self.folds.values():
            if fold.parent and not fold.title:
                size = counted(len(fold.operators), "operator")
                yield fold.module, {"title": fold.module, "detail": size, "to": {"fold": fold.id}}
        for number, op in enumerate(self.operators):
            names = (tensor.name for tensor in self.outputs(number))
            about = " ".join([op.name, op.op_type, op.module, op.source, *names])
            detail = " ".join(filter(None, (op.op_type, op.module)))
            yield about, {"title": op.name, "detail": detail, "to": {"op": self.keys[number]}}

    def _reads_image(self, number: int) -> bool:
        return any(self.tensors[t].name in self.images for t in self.operators[number].inputs)

    def _link(self, number: int) -> Fields:
        return {"op": self.keys[number], "type": self.operators[number].op_type}

    def _how_it_runs(self, number: int) -> str:
        op = self.operators[number]
        if op.op_type == INPUT:
            return ""
        if op.task is None:
            return "with no task: it was simplified, is a view, or is worked out while planning"
        if op.runs == "native":
            return f"in the native kernel {op.kernel}"
        return "as control flow" if op.runs == "control" else f"in Python ({op.runs})"


def _keys(outline: Outline) -> list[str]:
    """Names, of which an input or an operator in a subgraph may repeat another's."""
    seen = Counter[str]()
    keys = []
    for op in reversed(outline.operators):
        seen[op.name] += 1
        keys.append(op.name if seen[op.name] == 1 else f"{op.name} ({seen[op.name]})")
    return keys[::-1]
