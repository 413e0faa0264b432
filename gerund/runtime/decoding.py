"""One step of a text decoder over several sequences, each with a key/value cache of its own."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from gerund.drivers.kv_buffer import KvBuffer
from gerund.errors import Code, GerundError
from gerund.graph import Array, DType
from gerund.graph.dtypes import INT64, dtype_named
from gerund.plan.tasks import Sizes
from gerund.runtime.api import RunResult, TensorSpec
from gerund.runtime.caches_only import CachesOnly
from gerund.runtime.kv_caches import KvCaches, SharedCaches, roomy
from gerund.runtime.model import LoadedModel
from gerund.runtime.probe import Probe
from gerund.runtime.sharing import obstacle_to_sharing

_CACHE_PREFIX = re.compile(r"past_key_values|present_key_values|past|present")
_TOKEN_INPUTS = ("input_ids", "attention_mask", "position_ids", "use_cache_branch")

# (inputs, the outputs to compute, caches, the places in `work` of the sequences in this run)
RunModel: TypeAlias = Callable[[Mapping[str, Array], Sequence[str], KvCaches, range], RunResult]


class _CacheTensor(NamedTuple):
    past: str
    present: str
    dtype: DType
    heads: int
    features: int

    def shape(self, length: int, batch: int = 1) -> Sizes:
        return batch, self.heads, length, self.features


class SequenceCache:
    """The keys and values of one sequence's tokens. Dropping it frees them."""

    def __init__(self, tensors: Sequence[_CacheTensor]) -> None:
        self.length = self.capacity = 0
        self._hold([KvBuffer(tensor.shape(0), tensor.dtype) for tensor in tensors])

    @property
    def nbytes(self) -> int:
        """With its spare capacity."""
        return sum(buffer.elements.nbytes for buffer in self.buffers)

    def truncate(self, length: int) -> None:
        """Forget all but the first tokens. The memory stays, to be appended to."""
        if not 0 <= length <= self.length:
            raise ValueError(f"a cache of {self.length} tokens has no prefix of {length}")
        self.length = length

    def reserve(self, capacity: int) -> None:
        """Make room for so many tokens, so that steps up to there neither allocate nor copy."""
        if capacity > self.capacity:
            self._copy_from(self, self.length, capacity)

    def _copy_from(self, source: "SequenceCache", length: int, capacity: int) -> None:
        self._hold([KvBuffer.holding(buffer.prefix(length), capacity) for buffer in source.buffers])
        self.length, self.capacity = length, capacity

    def _hold(self, buffers: list[KvBuffer]) -> None:
        self.buffers = buffers
        self.addresses = np.array([buffer.address for buffer in buffers], INT64)


class StepResult(NamedTuple):
    # For each sequence: [its new tokens, vocabulary]. Empty if they were not wanted.
    logits: list[Array]
    # The tasks in which the overflow guard tripped, for any of the sequences.
    tripped: Sequence[str]


class Decoder:
    """Runs a model with `input_ids`, pasts and presents, and `logits`. For one thread at a time.

    `context` is the most tokens that a sequence may have. `obstacle` is None if sequences can
    share a run, and otherwise says why they take turns.
    """

    def __init__(self, model: LoadedModel, context: int) -> None:
        self._model, self.context = model, context
        self._tensors = _find_caches(model)
        self.pasts = [tensor.past for tensor in self._tensors]
        self._dtypes = _token_inputs(model, self.pasts)
        self.bytes_per_token = cache_bytes_per_token(model)
        self.obstacle = obstacle_to_sharing(model, self.pasts, self._stand_in_inputs, context)
        self._shared: SharedCaches | None = None

    @cached_property
    def vocabulary(self) -> int:
        """How many logits a token gets."""
        shape = next(spec.shape for spec in self._model.outputs if spec.name == "logits")
        if shape and isinstance(shape[-1], int):
            return shape[-1]
        return int(self.step([(self.new_cache(), [0])]).logits[0].shape[-1])

    def new_cache(self) -> SequenceCache:
        return SequenceCache(self._tensors)

    def copy_of(
        self, cache: SequenceCache, length: int | None = None, capacity: int | None = None
    ) -> SequenceCache:
        """For another sequence that begins with the same tokens, or with `length` of them."""
        twin, length = self.new_cache(), cache.length if length is None else length
        twin._copy_from(cache, length, capacity or self.capacity_for(length))
        return twin

    def capacity_for(self, length: int) -> int:
        """What a cache grows to when a step takes it to `length` and it lacks the room."""
        return min(roomy(length), self.context)

    def step(
        self,
        work: Sequence[tuple[SequenceCache, Sequence[int]]],
        *,
        share: bool = True,
        run: RunModel | None = None,
        logits: bool = True,
    ) -> StepResult:
        """Append tokens to each sequence. No cache's length moves unless the whole step succeeds.

        In a shared run each token is a batch row, and only the tensors outside attention are real:
        pasts are empty, and masks are those of lone tokens. Its shapes do not follow the lengths,
        so it is the quicker even for one sequence. Without `share` each sequence gets an ordinary
        run of the model, all of which can be watched, and which its inputs replay.
        Without `logits` the run may end at its last attention.
        """
        self._check(work)
        for cache, tokens in work:
            if (length := cache.length + len(tokens)) > cache.capacity:
                cache.reserve(self.capacity_for(length))
        run, outputs = run or self._run, ["logits"] * logits
        if share and work and not self.obstacle:
            results = [self._run_together(work, run, outputs)]
        else:
            results = [self._run_alone(*one, run, outputs, place) for place, one in enumerate(work)]
        for cache, tokens in work:
            cache.length += len(tokens)
        tripped = dict.fromkeys(name for result in results for name in result.tripped)
        return StepResult([rows for result in results for rows in result.logits], list(tripped))

    def run_model(
        self,
        inputs: Mapping[str, Array],
        outputs: Sequence[str],
        caches: KvCaches,
        *,
        seed: int | None = None,
        probe: Probe | None = None,
    ) -> RunResult:
        """What a step's `run` calls in the end."""
        if not (outputs or probe):
            probe = CachesOnly(self._model)
        return self._model.run(inputs, outputs=outputs, caches=caches, seed=seed, probe=probe)

    def _check(self, work: Sequence[tuple[SequenceCache, Sequence[int]]]) -> None:
        if len({cache for cache, _ in work}) < len(work):
            raise ValueError("a cache can take part in a step only once")
        for cache, tokens in work:
            if not len(tokens):
                raise GerundError(Code.INVALID_ARGUMENT, "a step needs at least one token")
            if (length := cache.length + len(tokens)) > self.context:
                raise GerundError(
                    Code.INVALID_ARGUMENT,
                    f"the sequence would have {length} tokens; the context is {self.context}",
                )

    def _run(
        self, inputs: Mapping[str, Array], outputs: Sequence[str], caches: KvCaches, _: range
    ) -> RunResult:
        return self.run_model(inputs, outputs, caches)

    def _run_alone(
        self,
        cache: SequenceCache,
        tokens: Sequence[int],
        run: RunModel,
        outputs: list[str],
        place: int,
    ) -> StepResult:
        start, stop = cache.length, cache.length + len(tokens)
        inputs = self._token_arrays(np.array([tokens]), np.arange(start, stop)[None], start)
        inputs.update(zip(self.pasts, [b.prefix(start) for b in cache.buffers], strict=True))
        caches = KvCaches(cache.buffers)
        presents = [tensor.present for tensor in self._tensors] if self.obstacle else []
        result = run(inputs, outputs + presents, caches, range(place, place + 1))
        for name, buffer in zip(presents, cache.buffers, strict=False):
            if caches.buffers.get(name) is not buffer:
                buffer.elements[:, :, start:stop] = result.outputs[name][:, :, start:stop]
        return StepResult([result.outputs[name][0] for name in outputs], result.tripped)

    def _run_together(
        self, work: Sequence[tuple[SequenceCache, Sequence[int]]], run: RunModel, outputs: list[str]
    ) -> StepResult:
        counts = [len(tokens) for _, tokens in work]
        ids = np.array([token for _, tokens in work for token in tokens])
        if self._shared is None or len(self._shared.tokens) != len(ids):
            self._shared = SharedCaches([(t.shape(0, len(ids)), t.dtype) for t in self._tensors])
        shared = self._shared
        shared.tokens[:] = [
            (number, cache.length + offset)
            for number, (cache, tokens) in enumerate(work)
            for offset in range(len(tokens))
        ]
        for number, (cache, _) in enumerate(work):
            shared.sequences[:, number] = cache.addresses
        inputs = self._token_arrays(ids[:, None], shared.tokens[:, 1:], 0)
        inputs.update(zip(self.pasts, shared.pasts, strict=True))
        result = run(inputs, outputs, shared, range(len(work)))
        spans = pairwise(accumulate(counts, initial=0)) if outputs else ()
        return StepResult([result.outputs["logits"][a:b, 0] for a, b in spans], result.tripped)

    def _token_arrays(self, ids: Array, positions: Array, past: int) -> dict[str, Array]:
        mask = np.ones((len(ids), past + ids.shape[1]), self._dtypes.get("attention_mask"))
        arrays = dict(zip(_TOKEN_INPUTS, (ids, mask, positions, [past > 0]), strict=True))
        return {name: np.array(arrays[name], dtype) for name, dtype in self._dtypes.items()}

    def _stand_in_inputs(self, past: int, count: int) -> dict[str, Array]:
        """A sequence's inputs, with pasts that take no memory."""
        positions = np.arange(past, past + count)[None]
        return self._token_arrays(np.zeros_like(positions), positions, past) | {
            t.past: np.broadcast_to(np.zeros((), t.dtype), t.shape(past)) for t in self._tensors
        }


def cache_bytes_per_token(model: LoadedModel) -> int:
    """Raises `unsupported` for a model without a decoder's caches."""
    return sum(math.prod(t.shape(1)) * t.dtype.itemsize for t in _find_caches(model))


def has_pasts(model: LoadedModel) -> bool:
    return any(_CACHE_PREFIX.match(spec.name) for spec in model.inputs)


def _find_caches(model: LoadedModel) -> list[_CacheTensor]:
    """Pairs names such as `past_key_values.0.key` and `present.0.key`."""

    def by_suffix(specs: Sequence[TensorSpec]) -> dict[str, TensorSpec]:
        matches = ((_CACHE_PREFIX.match(spec.name), spec) for spec in specs)
        return {spec.name[match.end() :]: spec for match, spec in matches if match}

    if any(node.attrs.get("sliding_window_cache") for node in model.compiled.graph.walk()):
        raise _not_a_decoder(
            "a cache that evicts (sliding_window_cache) cannot be truncated; load its folder"
        )
    presents, tensors = by_suffix(model.outputs), []
    for suffix, past in by_suffix(model.inputs).items():
        if (present := presents.get(suffix)) is None:
            raise _not_a_decoder(f"no output is the present of the input {past.name!r}")
        shapes = [spec.shape for spec in (past, present) if spec.shape and len(spec.shape) == 4]
        sizes = [[s[axis] for s in shapes if isinstance(s[axis], int)] for axis in (1, 3)]
        if not all(sizes):
            raise _not_a_decoder(f"{past.name!r} is not [batch, heads, tokens, features]")
        heads, features = (int(found[0]) for found in sizes)
        tensors.append(
            _CacheTensor(past.name, present.name, dtype_named(past.dtype), heads, features)
        )
    if not tensors:
        raise _not_a_decoder("it has no past keys and values among its inputs")
    return tensors


def _token_inputs(model: LoadedModel, pasts: Sequence[str]) -> dict[str, DType]:
    """The types of the inputs that a step makes from its tokens."""
    dtypes = {s.name: dtype_named(s.dtype) for s in model.inputs if s.name in _TOKEN_INPUTS}
    if "input_ids" not in dtypes or all(spec.name != "logits" for spec in model.outputs):
        raise _not_a_decoder("it needs an input 'input_ids' and an output 'logits'")
    for spec in model.inputs:
        if not (spec.optional or spec.name in dtypes or spec.name in pasts):
            raise _not_a_decoder(f"tokens do not tell its input {spec.name!r}")
    return dtypes


def _not_a_decoder(reason: str) -> GerundError:
    return GerundError(Code.UNSUPPORTED, f"this model cannot generate text: {reason}")
