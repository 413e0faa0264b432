import numpy as np
import pytest

from gerund.errors import GerundError
from tests.runtime.support import floats, load, parse, run_onnxruntime

# Layers that look alike but are not, shape arithmetic, a view, and steps that vanish when empty.
MODEL = """
g (float[n, 6] past, float[m, 6] x) => (float[a, 6] present, float[b, c] y, float[d, e] z) {
    present = Concat<axis=0>(past, x)
    one = Constant<value_ints=[1]>()
    two = Constant<value_ints=[2]>()
    three = Constant<value_ints=[3]>()
    end = Constant<value_ints=[99]>()
    rows = Shape<end=1>(present)
    first = Slice(past, one, end, one)
    second = Slice(past, two, end, one)
    both = Concat<axis=1>(first, second)
    turned = Transpose(both)
    y = Neg(turned)
    target = Concat<axis=0>(two, rows, three)
    folded = Reshape(present, target)
    sums = ReduceSum<keepdims=0>(folded, one)
    scale = Cast<to=1>(rows)
    z = Mul(sums, scale)
}
"""


def feed(past, new=1):
    return {"past": floats(past, 6), "x": floats(new, 6)}


def test_an_answer_does_not_depend_on_the_shapes_before_it(device):
    with load(MODEL, device) as model:
        for sizes in [(3,), (4,), (5,), (0,), (1,), (40,), (39, 2), (2, 0), (41,)]:
            inputs = feed(*sizes)
            found = model.run(inputs).outputs
            for name, wanted in run_onnxruntime(parse(MODEL), inputs).items():
                np.testing.assert_allclose(found[name], wanted, rtol=1e-5, atol=1e-4)


def test_earlier_plans_and_refused_shapes_leave_each_other_alone(device):
    with load(MODEL, device, memory_limit=50_000) as model:
        before = model.run(feed(3)).outputs
        with pytest.raises(GerundError, match="memory limit"):
            model.run(feed(1500))
        assert model.run(feed(4)).outputs["y"].shape == (9, 4)
        for name, array in model.run(feed(3)).outputs.items():
            np.testing.assert_array_equal(array, before[name])
