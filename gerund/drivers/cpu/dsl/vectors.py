"""Moves between the lanes of vectors."""

from collections.abc import Callable, Iterable, Sequence

from gerund.drivers.cpu.dsl.values import Val


def shuffle(a: Val, indices: Iterable[int], b: Val | None = None) -> Val:
    """Pick lanes by their position in `a` followed by `b`."""
    picks = [f"i32 {index:d}" for index in indices]
    second = f"{a.type} poison" if b is None else b.typed
    mask = f"<{len(picks)} x i32> <{', '.join(picks)}>"
    instruction = f"shufflevector {a.typed}, {second}, {mask}"
    if len(picks) > 1:
        return a.derive(instruction, lanes=len(picks))
    single = f"<1 x {a.type.split(' x ')[1]} {a.text.assign(instruction)}"
    return a.derive(f"extractelement {single}, i32 0", lanes=1)


def concat(a: Val, b: Val) -> Val:
    return shuffle(a, range(2 * a.lanes), b)


def reduce(vector: Val, combine: Callable[[Val, Val], Val]) -> Val:
    """Fold a power of two of lanes as a tree, with `operator.add` or `Val.max`, say."""
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = combine(shuffle(vector, range(half)), shuffle(vector, range(half, 2 * half)))
    return vector


def transpose(rows: Sequence[Val]) -> list[Val]:
    """Transpose n vectors of n lanes, where n is a power of two."""
    result, n = list(rows), len(rows)
    # Each round swaps one bit between the row's number and the lane's.
    for bit in (1 << shift for shift in range(n.bit_length() - 1)):
        for low in (row for row in range(n) if not row & bit):
            a, b = result[low], result[low | bit]
            result[low] = shuffle(a, (n + (i ^ bit) if i & bit else i for i in range(n)), b)
            result[low | bit] = shuffle(a, (n + i if i & bit else i | bit for i in range(n)), b)
    return result
