"""Four-bit SmolLM2, whose file lets an engine round activations to int8.

ONNX Runtime does so at every level of optimisation. Each engine's error is therefore its distance
from ONNX Runtime on the same weights without that leave.
"""

import numpy as np
import onnx
import pytest
from onnx import helper

from benchmarks.models import model_path
from benchmarks.models.sentences import SENTENCES
from tests.distances import relative_l2
from tests.models.peer import Decoding, Peer
from tests.models.test_deployed_models import HEAD_SIZE, prompt_for, tokenizer_of

pytestmark = pytest.mark.models

PROMPTS, PROMPT_TOKENS = 64, 8
# Engines add float32 in different orders, which moves a result by up to this share of itself.
ORDER_OF_SUMS = 1e-6


@pytest.fixture(scope="module")
def folder():
    return model_path("smollm2-int4")


def unrounded(model):
    twin = onnx.ModelProto()
    twin.CopyFrom(model)
    for attribute in (a for node in twin.graph.node for a in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    return twin


def exact_peer(model):
    return Peer(unrounded(model).SerializeToString(), optimised=False)


def products_apart(model, prompt):
    """A model of only the products, and the operands that they get from this prompt."""

    def floats(names):
        return [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [None] * 3) for n in names]

    products = [node for node in model.graph.node if node.op_type == "MatMulNBits"]
    names = list(dict.fromkeys(node.input[0] for node in products))
    model.graph.output.extend(floats(names))
    peer = exact_peer(model)
    found = peer(Decoding(peer, prompt, HEAD_SIZE).request())
    needed = {name for node in products for name in node.input}
    weights = [tensor for tensor in model.graph.initializer if tensor.name in needed]
    outputs = floats(node.output[0] for node in products)
    graph = helper.make_graph(products, "products", floats(names), outputs, weights)
    apart = helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)
    return apart, {name: found[name] for name in names}


def errors(steps, *engines):
    """Of each engine's logits, over all these requests and their exact answers."""
    requests, answers = zip(*steps, strict=True)
    exact = np.concatenate([answer["logits"] for answer in answers], 1)
    found = (np.concatenate([run(request)["logits"] for request in requests], 1) for run in engines)
    return [relative_l2(logits, exact) for logits in found]


def test_without_rounding_the_logits_are_onnxruntimes(served, folder, tmp_path):
    model = onnx.load(folder / "model.onnx")
    onnx.save(unrounded(model), path := tmp_path / "unrounded.onnx")
    steps = Decoding(exact_peer(model), prompt_for(folder), HEAD_SIZE).steps(8)
    with served(path) as infer:
        assert errors(steps, infer)[0] < 1e-4


def test_no_product_errs_more_than_onnxruntimes(served, folder, tmp_path):
    """With equal operands chance plays no part, for a prompt's rows or for a step's one."""
    model, operands = products_apart(onnx.load(folder / "model.onnx"), prompt_for(folder))
    onnx.save(model, path := tmp_path / "products.onnx")
    exact, peer = exact_peer(model), Peer(path)
    with served(path) as infer:
        for inputs in (operands, {name: rows[:, -1:] for name, rows in operands.items()}):
            ours, theirs = infer(inputs), peer(inputs)
            for name, wanted in exact(inputs).items():
                bound = relative_l2(theirs[name], wanted) + ORDER_OF_SUMS
                assert relative_l2(ours[name], wanted) <= bound, name


def test_over_many_prompts_the_logits_err_no_more_than_onnxruntimes(served, folder):
    """A last bit can change a rounding, and so all later ones: each prompt's error is a draw.

    Two equal engines each lead half the time, however many prompts are pooled. So this is a paired,
    one-sided t-test, which an equal engine fails for one set of prompts in five hundred.
    """
    text = tokenizer_of(folder).encode(" ".join(SENTENCES)).ids
    starts = np.linspace(0, len(text) - PROMPT_TOKENS, PROMPTS).astype(int)
    prompts = [np.array([text[start : start + PROMPT_TOKENS]]) for start in starts]
    exact, peer = exact_peer(onnx.load(path := folder / "model.onnx")), Peer(path)
    with served(path) as infer:
        pairs = [errors(Decoding(exact, p, HEAD_SIZE).steps(2), infer, peer) for p in prompts]
    excess = np.log([ours / theirs for ours, theirs in pairs])
    uncertainty = excess.std(ddof=1) / PROMPTS**0.5
    assert uncertainty < 0.03, "the prompts differ too much to tell"
    assert excess.mean() <= 3 * uncertainty
