"""ONNX Runtime as the judge of a model, and the requests that drive an exported decoder."""

import numpy as np
import onnxruntime

from tests.distances import relative_l2

_PAST = "past_key_values"


class Peer:
    def __init__(self, source, optimised=True):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        if not optimised:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = onnxruntime.InferenceSession(source, options)
        self.shapes = {given.name: given.shape for given in self._session.get_inputs()}

    def __call__(self, inputs):
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(None, inputs), strict=True))

    def taken(self, offered):
        """Those of these inputs that the model has."""
        return {name: offered[name] for name in self.shapes}


def assert_close(found, wanted, limit=1e-4):
    assert found.keys() == wanted.keys()
    for name, array in wanted.items():
        assert (found[name].dtype, found[name].shape) == (array.dtype, array.shape), name
        if array.size:
            assert relative_l2(found[name], array) < limit, name


class Decoding:
    """The state between a decoder's steps. The first has an empty past, as optimum gives it."""

    def __init__(self, peer, prompt, head_size, mask=None, **fixed):
        self._peer, self._fixed, self._ids = peer, fixed, prompt
        self._mask = np.ones_like(prompt) if mask is None else mask
        self._past = {
            name: np.zeros((len(prompt), shape[1], 0, head_size), np.float32)
            for name, shape in peer.shapes.items()
            if name.startswith(_PAST)
        }

    def request(self):
        count = self._ids.shape[1]
        offered = {
            "input_ids": self._ids,
            "attention_mask": self._mask,
            "position_ids": np.maximum(self._mask.cumsum(1) - 1, 0)[:, -count:],
            "cache_position": np.arange(self._mask.shape[1])[-count:],
            "use_cache_branch": np.array([self._mask.shape[1] > count]),
        }
        return self._peer.taken(offered | self._past | self._fixed)

    def advance(self, outputs):
        """Take each row's likeliest token, and return them."""
        for name in self._past:
            # After its first step, a merged decoder returns nothing for the encoder's keys.
            if (present := outputs[name.replace(_PAST, "present")]).size:
                self._past[name] = present
        self._ids = outputs["logits"][:, -1:].argmax(2)
        self._mask = np.concatenate([self._mask, np.ones_like(self._ids)], 1)
        return self._ids[:, 0]

    def steps(self, count):
        """Requests and ONNX Runtime's answers, along the tokens that it picks."""
        for _ in range(count):
            outputs = self._peer(request := self.request())
            yield request, outputs
            self.advance(outputs)
