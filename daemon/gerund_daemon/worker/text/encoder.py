"""A model that embeds: from texts to its inputs, and from its output to vectors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gerund.errors import Code, GerundError
from gerund.format.text import EmbeddingSettings, TextSettings
from gerund.graph import Array
from gerund.graph.dtypes import dtype_named
from gerund.runtime.model import LoadedModel
from gerund.wire.embedding import Text
from gerund_daemon.worker.text.grouping import group_by_length
from gerund_daemon.worker.text.pooling import normalized, pooled
from gerund_daemon.worker.text.tokenizer import Tokenizer

_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
# An export of all of sentence-transformers' steps gives this, which is pooled already.
_POOLED = "sentence_embedding"
_OUTPUTS = (_POOLED, "last_hidden_state", "token_embeddings", "hidden_states")
# BERT's, for a folder that names no limit.
_USUAL_MAX_TOKENS = 512


class Tokens(NamedTuple):
    ids: Sequence[int]
    truncated: bool


class Encoder:
    def __init__(self, model: LoadedModel, text: TextSettings, tokenizer: Tokenizer) -> None:
        self._settings = settings = text.embedding
        self._tokenizer = tokenizer
        # RoBERTa's kind count positions by this token.
        self._padding = tokenizer.token_id(text.special_tokens.get("pad_token", "")) or 0
        self.output = _find_output(model, settings)
        specs = {spec.name: spec for spec in model.inputs}
        for name, spec in specs.items():
            if name not in _INPUTS and not spec.optional:
                raise _cannot_embed(f"a text does not tell its input {name!r}")
        if "input_ids" not in specs:
            raise _cannot_embed("it has no input 'input_ids'")
        self._dtypes = {name: dtype_named(specs[name].dtype) for name in _INPUTS if name in specs}
        length = (specs["input_ids"].shape or [None])[-1]
        self._fixed_length = length if isinstance(length, int) else None
        limits = filter(None, (settings.max_tokens, self._fixed_length))
        self.max_tokens = min(limits, default=_USUAL_MAX_TOKENS)
        try:
            model.check_batchable()
            self._shares_runs = True
        except GerundError:
            # As when it quantises by a whole tensor's range: one text would change another.
            self._shares_runs = False

    def tokens(self, text: Text) -> Tokens:
        if isinstance(text, str):
            text = self._settings.prefix + text
            text = text.lower() if self._settings.lowercase else text
            tokens = Tokens(*self._tokenizer.encode_within(text, self.max_tokens))
        elif (largest := max(text)) >= self._tokenizer.size:
            raise GerundError(
                Code.INVALID_ARGUMENT,
                f"the token id {largest} is not among this model's {self._tokenizer.size}; "
                "send text, if the ids come from another tokenizer",
            )
        else:
            tokens = Tokens(text[: self.max_tokens], len(text) > self.max_tokens)
        if not tokens.ids:
            raise GerundError(Code.INVALID_ARGUMENT, f"the text {text!r:.60} has no tokens")
        return tokens

    def groups(self, lengths: Sequence[int]) -> list[list[int]]:
        if not self._shares_runs or len(lengths) == 1:
            return [[index] for index in range(len(lengths))]
        return group_by_length(lengths, padding="attention_mask" in self._dtypes)

    def inputs(self, texts: Sequence[Sequence[int]]) -> dict[str, Array]:
        lengths = np.array([len(ids) for ids in texts])
        positions = np.tile(np.arange(self._fixed_length or lengths.max()), (len(texts), 1))
        mask = positions < lengths[:, None]
        ids = np.full(mask.shape, self._padding)
        ids[mask] = np.concatenate(texts)
        arrays = dict(zip(_INPUTS, (ids, mask, np.zeros_like(ids), positions), strict=True))
        return {name: arrays[name].astype(dtype) for name, dtype in self._dtypes.items()}

    def vectors(self, output: Array, lengths: Sequence[int]) -> Array:
        if output.ndim != (2 if self.output == _POOLED else 3):
            raise _cannot_embed(f"its output {self.output!r} has the shape {list(output.shape)}")
        vectors = output.astype(np.float32, copy=False)
        # An overflow is the guard's to report.
        with np.errstate(all="ignore"):
            if self.output != _POOLED:
                texts = zip(vectors, lengths, strict=True)
                vectors = np.stack([pooled(rows[:n], self._settings.pooling) for rows, n in texts])
            return normalized(vectors) if self._settings.normalize else vectors


def _cannot_embed(reason: str) -> GerundError:
    return GerundError(Code.UNSUPPORTED, f"this model cannot embed text: {reason}")


def _find_output(model: LoadedModel, settings: EmbeddingSettings) -> str:
    names = [spec.name for spec in model.outputs]
    found = next((name for name in _OUTPUTS if name in names), None)
    if found is None and len(names) == 1 and names != ["logits"]:
        found = names[0]
    if found is None:
        raise _cannot_embed(f"it has none of the outputs {', '.join(_OUTPUTS)}")
    if settings.unsupported and found != _POOLED:
        raise _cannot_embed(
            f"its folder asks for {', '.join(settings.unsupported)}; export it with those steps "
            "inside, by `optimum-cli export onnx --library-name sentence_transformers`, "
            "and put that ONNX file in this one's place"
        )
    return found
