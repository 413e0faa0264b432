"""What `gectl dump` makes of records: the live table, the float16 ranking, acl.json."""

import json

import numpy as np
import pytest

from gerund.errors import GerundError
from gerund.runtime.debug.readout import holding
from gerund.wire.records import Record
from gerund_client.cli.debug.acl import read_acl
from gerund_client.cli.debug.float16_risk import Float16Risk
from gerund_client.cli.debug.live import shortened
from gerund_client.cli.debug.table_view import TableView
from gerund_client.cli.debug.tables import Latest


def record(name, *values, op_type="Mul", io="output", **facts):
    made = Record("tensor", op_name=name, op_type=op_type, tensor_name=name, io=io, **facts)
    return holding(made, np.array(values, np.float32))


def test_keys_scroll_sort_search_and_hold_peaks():
    table = Latest(histogram=False)
    for layer, *values in ((0, 1, 900), (0, 1, 2), (1, -50, 3), (2, 0, 7), (3, 4, 5)):
        table.add(record(f"layer.{layer}", *values))
    view = TableView(table.headers)

    def layers(*keys):
        for key in keys:
            view.press(key, 2)
        rows = view.window(view.arranged(table.rows(peaks=view.holds_peaks)), 2)
        return [int(row[0][-1]) for row in rows]

    assert [layers(), layers("\x1b[B"), layers(" "), layers("g")] == [
        [0, 1],
        [1, 2],
        [2, 3],
        [0, 1],
    ]
    assert [layers("s"), layers("s"), layers("p"), layers("r")] == [[1, 3], [2, 3], [0, 2], [1, 3]]
    assert layers(*"/r.2q\x7f\n") == [2] and not view.has_quit
    assert layers("\x1b", "q") == [1, 3] and view.has_quit


@pytest.mark.parametrize("width", range(12, 70, 3))
def test_a_shortened_name_keeps_its_numbers(width):
    name = shortened("/model/encoder/stages.2/layer.11/attention/self/query/MatMul_output_0", width)
    assert len(name) <= width and "2" in name and "11" in name


def test_the_float16_ranking():
    risk = Float16Risk()
    for made in (
        record("mask", 0, -1e9, masked=True),
        record("zeros", 0, 0),
        record("bias", -20, 3, masked=True),
        record("square", 7e4),
        record("scores", -np.inf, 9e9, masked=True),
        record("tiny", 1e-9, -1e-9),
        record("small", 1e-5, 0),
        record("variance", 1e-10, 1, op_type="ReduceMean"),
        record("weights", 1e-10, 1, op_type="Softmax"),
    ):
        risk.add(made)
    assert [(row[0], row[-1]) for row in risk.rows()] == [
        *(("square", "overflows first"), ("scores", "overflows")),
        *(("variance", "underflows"), ("tiny", "underflows"), ("small", "subnormal")),
        *(("bias", ""), ("weights", ""), ("zeros", ""), ("mask", "mask")),
    ]


def acl(folder, item, **dump):
    (folder / "acl.json").write_text(json.dumps({"dump": {"dump_list": [item], **dump}}))
    return read_acl(folder / "acl.json", "net")


def test_acl_layers_and_blacklists_are_honoured(tmp_path):
    item = {
        "layer": ["a", "b"],
        "optype_blacklist": [{"name": "Conv", "pos": ["input1"]}],
        "opname_blacklist": [{"name": "b", "pos": ["output0"]}],
    }
    options = acl(tmp_path, item, dump_op_switch="off", dump_level="op")
    assert options["ops"] == ["a", "b"]
    convolution = [record("a", 1, op_type="Conv", io="input", index=i) for i in (0, 1)]
    records = *convolution, record("a", 1), record("b", 1)
    assert [made in options["blacklist"] for made in records] == [False, True, False, True]


@pytest.mark.parametrize(
    ("item", "dump", "word"),
    [
        ({"opname_range": [{"begin": "a", "end": "b"}]}, {}, "opname_range"),
        ({"watcher_nodes": ["a"]}, {}, "watcher_nodes"),
        ({}, {"dump_scene": "watcher"}, "dump_scene"),
        ({}, {"dump_level": "kernel"}, "dump_level"),
        ({}, {"dump_mdoe": "all"}, "dump_mdoe"),
        ({"opname_blacklist": [{"name": "a", "pos": ["first"]}]}, {}, "first"),
    ],
)
def test_other_acl_keys_are_refused_by_name(tmp_path, item, dump, word):
    with pytest.raises(GerundError, match=word):
        acl(tmp_path, item, **dump)
