import math
import re
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from gerund.drivers.cpu import arguments, driver, kernel
from gerund.drivers.cpu.arguments import (
    Arguments,
    Integer,
    IntegerList,
    ListOf,
    Memory,
    Real,
    Ref,
    flatten,
)
from gerund.drivers.cpu.kernel import CpuLaunch, Function
from gerund.drivers.cpu.tile import TileCode
from gerund.errors import GerundError
from gerund.graph import DType, Node, Value
from gerund.graph.dtypes import FLOAT32
from gerund.ops.core.operator import dtype_of
from tests.drivers.harness import run_node


class Term(Arguments):
    source: Memory
    picks: IntegerList
    weight: Real


class SumArguments(Arguments):
    terms: ListOf[Term]
    target: Memory
    offset: Integer


@dataclass(frozen=True)
class WeightedSum:
    terms: int

    def emit(self, k, a: SumArguments):
        total = k.variable(a.offset.to(FLOAT32))
        for term in a.terms.exactly(self.terms):
            for i in k.range(term.picks.count):
                total.value += term.source.of(FLOAT32)[term.picks[i]] * term.weight.to(FLOAT32)
        a.target.of(FLOAT32)[0] = total.value


def run_family(monkeypatch, family, op_type, x, shape):
    monkeypatch.setattr(driver, "FAMILIES", (family,))
    node = Node(op_type, "node", [Value("x", FLOAT32, x.shape)], [Value("y", FLOAT32, shape)])
    return run_node(node, [x], shapes=[shape])[0][0]


def weighted_sum(monkeypatch, terms):
    def prepare(node, context):
        record = SumArguments(terms=terms, target=Ref.output(), offset=1000)
        launch = CpuLaunch([context.compile(WeightedSum(2)).phase(1, record)])
        return SimpleNamespace(name="sum", bind=lambda *_: launch)

    family = SimpleNamespace(supports=lambda node: True, prepare=prepare)
    return run_family(monkeypatch, family, "ReduceSum", np.arange(10, dtype=FLOAT32), ())


TERMS = [
    Term(source=Ref.input(0), picks=[1, 2, 9], weight=0.5),
    Term(weight=-2, picks=(3,), source=Ref.input(0, offset=16)),
]


def test_native_code_reads_what_bind_wrote(monkeypatch):
    assert weighted_sum(monkeypatch, TERMS) == 1000 + (1 + 2 + 9) * 0.5 - 2 * 7


def test_a_list_of_another_length_fails_the_task(monkeypatch):
    with pytest.raises(GerundError, match="has another length than its code expects"):
        weighted_sum(monkeypatch, TERMS[:1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ofset": 1}, "SumArguments has no field ofset"),
        ({"offset": 1.5}, "SumArguments.offset must be an integer, not 1.5"),
        ({"offset": Ref.input(0)}, "SumArguments.offset must be an integer, not Ref"),
        ({"target": 0}, "SumArguments.target must be a Ref, not 0"),
        ({"terms": TERMS[0]}, "SumArguments.terms must be a list, each item a Term"),
        ({"terms": [1]}, "SumArguments.terms must be a list, each item a Term"),
    ],
)
def test_a_wrong_field_is_named(change, message):
    with pytest.raises(TypeError, match=message):
        SumArguments(**{"terms": [], "target": Ref.output(), "offset": 0, **change})


def test_a_missing_field_is_named():
    with pytest.raises(TypeError, match="Term lacks picks and lacks weight"):
        Term(source=Ref.input(0))


def test_a_function_takes_only_its_own_record():
    with pytest.raises(TypeError, match="WeightedSum takes a SumArguments, not a Term"):
        Function(WeightedSum(2), address=0).phase(1, TERMS[0])


def test_a_field_of_an_unknown_type_is_refused():
    with pytest.raises(TypeError, match=r"Plain\.count is declared as <class 'int'>"):

        class Plain(Arguments):
            count: int


def test_integer_like_values_pass_through_untouched():
    class Opaque:
        def __index__(self):
            raise AssertionError("converted")

        __bool__ = __int__ = __index__

    offset, pick = Opaque(), Opaque()
    terms = [Term(source=Ref.input(0), picks=[pick], weight=1)]
    flat = flatten(SumArguments(terms=terms, target=Ref.output(), offset=offset))
    assert [word for word in flat.integers if isinstance(word, Opaque)] == [offset, pick]


def test_the_manuals_kernel_runs(monkeypatch):
    page = (Path(__file__).parents[2] / "docs/cpu-driver.md").read_text()
    source = re.search(r"## Writing a kernel.*?```python\n(.*?)```", page, re.DOTALL)[1]
    names = {**vars(arguments), **vars(kernel), "__name__": __name__}
    names.update(math=math, TileCode=TileCode, DType=DType, dtype_of=dtype_of)
    exec(source, names)
    x = np.arange(50_001, dtype=FLOAT32)
    y = run_family(monkeypatch, SimpleNamespace(**names), "Neg", x, x.shape)
    np.testing.assert_array_equal(y, -x)
