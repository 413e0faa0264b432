"""Every operator that may run on `onnx.reference` is held to something outside it."""

import numpy as np
import pytest

from gerund import backend
from gerund.ops.core.reference import REFERENCE_OPERATORS
from tests.classical.peer import assert_same, peer_session
from tests.ops.node_cases import CASES
from tests.ops.single_nodes import call

COMPARED = {
    ("", "MelWeightMatrix"): [
        call("MelWeightMatrix", 17, *np.int64([bins, length, rate]), *np.float32([low, high]))
        for bins, length, rate, low, high in [
            (8, 16, 8192, 0, 4096),
            (80, 400, 16000, 0, 8000),
            (128, 2048, 44100, 20, 16000),
            (40, 511, 22050, 125, 7600),
        ]
    ],
}


@pytest.mark.parametrize("operator", sorted(REFERENCE_OPERATORS), ids=lambda pair: pair[1])
def test_it_gives_what_onnxruntime_gives_unless_that_lacks_it(operator):
    for single in COMPARED.get(operator, ()):
        expected = peer_session(single.model()).run(None, single.feeds)
        assert_same(backend.run_model(single.model(), single.feeds, "emulator"), expected)
    if operator not in COMPARED:
        # test_node_cases.py runs these.
        model = next(
            case.model
            for case in CASES.values()
            if [(node.domain, node.op_type) for node in case.model.graph.node] == [operator]
        )
        with pytest.raises(
            Exception, match=r"is not a registered|official support|Unsupported model IR"
        ):
            peer_session(model)
