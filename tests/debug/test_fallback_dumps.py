"""Looking inside requests that run on a model's fallback."""

import numpy as np

from tests.debug.networks import read_step
from tests.runtime.support import parse
from tests.runtime.test_assumptions import LINEAR, MEANS


def test_a_subscriber_follows_requests_to_the_fallback_and_back(client, serve):
    name = serve("namesakes", parse(MEANS))
    source = np.ones((1, 2), np.float32)
    with client.subscribe(name, tensors=["mean"], data="tensor") as stream:
        for target, mean in (([[1, 3]], 2), ([[1, 2, 6]], 3), ([[4, 4]], 4)):
            client.infer(name, {"source": source, "target": np.float32(target)})
            assert [record.array.item() for record in read_step(stream)] == [mean]
    outputs = client.infer(name, {"source": source, "target": np.full((1, 3), 3e38, np.float32)})
    assert outputs.tripped[0] == "ReduceSum_total"
    assert client.inspect(name)["runtime"]["fallback"]["sizes"] == ["length"]


def test_values_are_recomputed_from_the_weights_that_the_request_used(client, serve):
    name = serve("listed-weights", parse(LINEAR))
    x = np.ones((1, 2), np.float32)
    with client.subscribe(name, tensors=["product"], data="tensor") as stream:
        for supplied, product in (({}, [4, 6]), ({"w": np.eye(2, dtype=np.float32)}, [1, 1])):
            client.infer(name, {"x": x, **supplied})
            assert [record.array.tolist() for record in read_step(stream)] == [[product]]
