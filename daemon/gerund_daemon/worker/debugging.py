"""Where dumps and the overflow guard meet the worker's runs."""

from collections.abc import Callable, Mapping, Sequence

from gerund.errors import Code, GerundError
from gerund.format.model import CompiledModel
from gerund.graph import Array
from gerund.runtime.api import Allocate, RunResult
from gerund.runtime.model import LoadedModel
from gerund.wire.codec import Buffer, Fields
from gerund.wire.models import ModelOptions


class Debugger:
    def __init__(
        self,
        model: LoadedModel,
        compiled: CompiledModel,
        options: ModelOptions,
        emit: Callable[[Fields, Sequence[Buffer]], None],
    ) -> None:
        self._model = model

    def run(
        self,
        inputs: Mapping[str, Array],
        outputs: Sequence[str] | None,
        allocate: Allocate | None,
        request_ids: Sequence[str],
    ) -> RunResult:
        """Inputs may lie in a client's shared memory: copy what is needed after the reply."""
        return self._model.run(inputs, outputs=outputs, allocate=allocate)

    def after_replies(self) -> None:
        """The run's replies are on their way, so work done here delays only later requests."""

    def control(self, op: str, fields: Fields) -> Fields:
        raise GerundError(Code.UNSUPPORTED, f"the worker has no op {op!r}")
