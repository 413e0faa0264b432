"""How graphs, tensors and the past are cut down to what a page can show."""

import base64
import random
from itertools import combinations

import ml_dtypes
import numpy as np
import pytest

from gerund.errors import GerundError
from gerund.wire.outline import Outline, OutlineOperator, OutlineTensor
from gerund.wire.records import Record
from gerund_client.ui.atlas import Atlas
from gerund_client.ui.history import MOST_STEPS, History, Served
from gerund_client.ui.levels import Level
from gerund_client.ui.pictures import picture, read_cut


def random_outline(seed, count, modules):
    """Modules are interleaved, so that folds feed each other."""
    draw, operators, module = random.Random(seed), [], ""
    for number in range(count):
        if draw.random() < 0.15:
            module = ".".join(draw.choices(modules, k=draw.randint(0, 4))) if modules else ""
        reads = [max(0, number - int(draw.expovariate(0.3)) - 1) for _ in range(draw.randint(0, 2))]
        kind = "Input" if number < 12 else draw.choice(["Add", "Add", "Shape", "Gather"])
        reads = [] if kind == "Input" else reads
        task = f"op{number}" if kind == "Add" else None
        operators.append(
            OutlineOperator(
                f"op{number}", kind, module, "", reads, [number], None, task, None, None
            )
        )
    tensors = [OutlineTensor(f"t{n}", "float32", None, "stored", False) for n in range(count)]
    return Outline("", None, operators, tensors)


@pytest.mark.parametrize(
    ("count", "modules"),
    [(1, []), (65, []), (5000, []), (40, "ab"), (400, "ab01"), (3000, "abcdefg0123")],
)
def test_every_operator_has_one_box_in_a_small_level_where_none_overlap(count, modules):
    atlas = Atlas(random_outline(count, count, modules))
    assert len(atlas.folds) == len(list(atlas.root.family()))
    shown = []
    for fold in atlas.folds.values():
        boxes = Level(atlas, fold).drawing["boxes"]
        assert len(boxes) <= 72
        for one, other in combinations(boxes, 2):
            assert max(abs(one[axis] - other[axis]) for axis in "xy") > 0.95
        shown += (b["to"]["op"] for b in boxes if b["kind"] not in ("fold", "outside"))
    assert sorted(shown) == sorted(f"op{number}" for number in range(count))


def outline_of(rows):
    """Each row is a type, a module and the rows that it reads. None stands for a weight."""
    weight = len(rows)
    operators = [
        OutlineOperator(
            *(f"op{number}", kind, module, "", [weight if t is None else t for t in reads]),
            *([number], None, None if kind in ("Input", "Shape") else "task", None, None),
        )
        for number, (kind, module, *reads) in enumerate(rows)
    ]
    tensors = [OutlineTensor(f"t{n}", "float32", None, "stored", False) for n in range(weight)]
    return Outline("", None, operators, [*tensors, OutlineTensor("w", "int8", (), "weight", False)])


def top_of(rows):
    atlas = Atlas(outline_of(rows))
    drawing = Level(atlas, atlas.root).drawing
    titles = [box["title"] for box in drawing["boxes"]]
    return titles, [(edge["from"], edge["to"]) for edge in drawing["edges"]]


@pytest.mark.parametrize(
    ("module", "folds"),
    [
        ("", ["part 1 to 24", "part 25 to 48", "part 49 to 72", "part 73 to 96"]),
        ("block.{}", ["block.0", "block.1", "block.2", "block.3"]),
    ],
)
def test_weights_that_a_quantiser_lists_first_lie_beside_their_readers(module, folds):
    weights = [("DequantizeLinear", "", None)] * 48
    layers = [("Conv", module.format(n // 12), 48 + n if n else 0, 1 + n) for n in range(48)]
    titles, edges = top_of([("Input", ""), *weights, *layers])
    assert titles == ["op0", *folds]
    assert edges == [(0, 1), (1, 2), (2, 3), (3, 4)]


def test_arithmetic_on_shapes_does_not_keep_the_main_module_closed():
    layers = [("Add", f"body.layer.{n // 4}", n) for n in range(8)]
    shapes = [("Shape", "body", 0)] * 70
    titles, _ = top_of([("Input", ""), *layers, *shapes, ("Neg", "", 8)])
    assert titles == ["op0", "body.layer.0", "body.layer.1", "Neg", "shape arithmetic"]


def cells(array, text):
    drawn = picture(array, read_cut(text, array.shape))
    shape = [drawn[side]["count"] for side in ("tiles", "rows", "columns")]
    return np.frombuffer(base64.b64decode(drawn["cells"])).reshape(shape)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_large_tensor_is_reduced_and_hides_no_outlier(dtype):
    array = np.ones((1000, 3001), dtype)
    array[999, 3000], array[8, 16], array[17, 33], array[17, 34] = -512, np.inf, np.nan, 4
    wanted = np.ones((1, 125, 188))
    wanted[0, -1, -1], wanted[0, 1, 1], wanted[0, 2, 2] = -512, np.inf, np.nan
    np.testing.assert_array_equal(cells(array, ":, :"), wanted)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64, bool, np.complex64])
def test_a_slice_is_numpys_and_is_fitted_to_a_shorter_tensor(dtype):
    array = np.arange(60).reshape(3, 4, 5).astype(dtype)
    np.testing.assert_array_equal(cells(array, "[1:, -1, :3]")[0], array[1:, -1, :3])
    np.testing.assert_array_equal(cells(array, "9, 7:9, 2:99")[0], array[2, :, 2:])
    np.testing.assert_array_equal(cells(array, "1, 2, 3"), [[[array[1, 2, 3]]]])
    np.testing.assert_array_equal(cells(array, ":, :, :"), array)
    np.testing.assert_array_equal(cells(array, "2,")[0], array[2,])
    np.testing.assert_array_equal(cells(array, "..., 1")[0], array[..., 1])
    np.testing.assert_array_equal(cells(array, "1, ..., 2, :")[0, 0], array[1, ..., 2, :])


def test_strings_are_listed():
    drawn = picture(np.array([["a", "<b>"], ["", "d"]], object), [range(2), 1])
    assert drawn["strings"] == ["<b>", "d"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("0, 0, 0, 0, 0", r"5 parts, but the shape is \[2, 2, 2, 2\]"),
        ("..., ...", "'...' is neither"),
        ("0, 0, x, :", "'x' is neither"),
        (":,:,:,:", "three axes"),
    ],
)
def test_a_bad_slice_is_explained(text, words):
    with pytest.raises(GerundError, match=words):
        read_cut(text, (2, 2, 2, 2))


@pytest.mark.parametrize(("size", "kept"), [(1, MOST_STEPS), (50 << 20, 2), (200 << 20, 1)])
def test_the_history_keeps_the_latest_steps_within_its_bounds(size, kept):
    history, model = History(), Served("m", "")
    record = Record("tensor", tensor_name="x", array=np.empty(size, np.uint8))
    for time in range(500):
        history.add(model, Record("step_end", time=time), [record])
    assert [step.envelope.time for step in history.steps(model)] == list(range(500 - kept, 500))
