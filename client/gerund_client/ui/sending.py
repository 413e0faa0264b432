"""Requests that are sent from the page."""

import base64
import math
import tempfile
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import click
import trio

from gerund.errors import Code, GerundError
from gerund.graph import Array
from gerund.runtime.api import TensorSpec
from gerund.wire.codec import Fields
from gerund.wire.messages import optional, required
from gerund.wire.models import ModelInfo
from gerund_client import AsyncClient
from gerund_client.cli.inputs import InputSources
from gerund_client.cli.parameters import ShapesType
from gerund_client.cli.served import specs_of
from gerund_client.cli.text import counted, duration_text, shape_text
from gerund_client.ui.history import Served, Step
from gerund_client.ui.spelling import token_text

# Each is a step, and the history must have room for them all.
MOST_TOKENS = 256
_MOST_OUTPUTS_NAMED = 3


@dataclass(slots=True)
class Answer:
    """The latest request that a page sent to a model, and how it went."""

    model: Served
    request_id: str
    # As the page gave it, to be sent again.
    form: Fields
    state: str = "running"
    summary: str = "Running…"
    tokens: list[Fields] = field(default_factory=list)
    prompt_tokens: int = 0
    tripped: Sequence[str] = ()

    def step(self, steps: Sequence[Step], token: int | None = None) -> Step | None:
        """The one that chose this token of the answer, or else the request's last."""
        own = [step for step in steps if self.request_id in step.envelope.request_ids]
        if token is not None:
            own = [step for step in own if step.end == self.prompt_tokens + token]
        return own[-1] if own and self.state != "running" else None

    def to_data(self) -> Fields:
        names = ("state", "summary", "tripped")
        return {name: getattr(self, name) for name in names} | {"tokens": self.tokens.copy()}


async def send(
    client: AsyncClient,
    info: ModelInfo,
    use_of_text: str | None,
    answer: Answer,
    get_ready: Callable[[], Awaitable[None]],
    changed: Callable[[], None],
) -> None:
    """Fills in the answer as it comes."""
    try:
        await get_ready()
        if "text" not in answer.form:
            await _infer(client, info, answer)
        elif use_of_text == "embed":
            await _embed(client, answer)
        else:
            await _generate(client, answer, use_of_text == "chat", changed)
        answer.state = "done"
    except GerundError as error:
        answer.state, answer.summary = "failed", error.message
    finally:
        if answer.state == "running":
            answer.state, answer.summary = "failed", "Cancelled"
        changed()


async def _generate(
    client: AsyncClient, answer: Answer, is_chat: bool, changed: Callable[[], None]
) -> None:
    text, most = required(answer.form, "text", str), required(answer.form, "max_tokens", int)
    if not 1 <= most <= MOST_TOKENS:
        message = f"the page shows 1 to {MOST_TOKENS} tokens, not {most}"
        raise GerundError(Code.INVALID_ARGUMENT, message)
    stream = await client.generate(
        answer.model.name,
        None if is_chat else text,
        stream=True,
        messages=[{"role": "user", "content": text}] if is_chat else None,
        max_tokens=most,
        # So that sending it again gives the same steps.
        temperature=0,
        logprobs=0,
        request_id=answer.request_id,
    )
    async with stream:
        async for piece in stream:
            answer.tokens += (
                {"text": token_text(s.token, s.bytes), "chance": f"{math.exp(s.logprob):.1%}"}
                for s in piece.logprobs
            )
            changed()
    result = stream.result
    assert result
    answer.prompt_tokens, answer.tripped = result.prompt_tokens, result.tripped
    made = counted(len(answer.tokens), "token")
    answer.summary = f"{made} in {duration_text(result.compute_time)}"


async def _embed(client: AsyncClient, answer: Answer) -> None:
    text = required(answer.form, "text", str)
    result = await client.embed(answer.model.name, text, request_id=answer.request_id)
    answer.tripped = result.tripped
    answer.summary = (
        f"A vector of {result.vectors.shape[1]:,} from {counted(result.tokens[0], 'token')}"
        f"{', truncated,' * bool(result.truncated)} in {duration_text(result.compute_time)}"
    )


async def _infer(client: AsyncClient, info: ModelInfo, answer: Answer) -> None:
    inputs = await trio.to_thread.run_sync(_inputs, answer.form, specs_of(info.inputs))
    try:
        outputs = await client.infer(info.name, inputs, request_id=answer.request_id)
    except GerundError as error:
        if "file" in answer.form or error.code != Code.INVALID_ARGUMENT:
            raise
        # The usual sizes do not suit every model, and the user has not seen them.
        sizes = (f"{name}={'x'.join(map(str, a.shape))}" for name, a in inputs.items() if a.ndim)
        message = f"{error.message}. The shapes were {', '.join(sizes) or 'those of scalars'}"
        raise GerundError(error.code, message) from None
    named = [f"{name} {shape_text(array.shape)}" for name, array in outputs.items()]
    if (more := len(named) - _MOST_OUTPUTS_NAMED) > 0:
        named[_MOST_OUTPUTS_NAMED:] = [f"{more:,} more"]
    answer.tripped = outputs.tripped
    answer.summary = f"{', '.join(named)} in {duration_text(outputs.compute_time)}"


def _inputs(form: Fields, specs: Sequence[TensorSpec]) -> Mapping[str, Array]:
    """From a file as `--inputs` takes it, or else as `--random` makes them."""
    if (file := optional(form, "file", dict)) is None:
        try:
            text = (optional(form, "shapes", str) or "").strip()
            shapes = ShapesType().convert(text, None, None) if text else {}
            return InputSources((), (), True, shapes, optional(form, "seed", int) or 0).read(specs)
        except (click.BadParameter, ValueError, MemoryError) as error:
            raise GerundError(Code.INVALID_ARGUMENT, str(error)) from None
        except GerundError as error:
            raise GerundError(error.code, error.message.replace("--shape", "Shapes:")) from None
    name = required(file, "name", str)
    with tempfile.TemporaryDirectory() as folder:
        # The reader goes by the suffix, and the rest of the name is the user's text.
        suffixes = (s for s in (".json", ".pb") if name.lower().endswith(s))
        path = Path(folder, f"inputs{next(suffixes, '')}")
        path.write_bytes(base64.b64decode(required(file, "content", str)))
        try:
            return InputSources((), [path], False, {}, 0).read(specs)
        except GerundError as error:
            message = error.message.replace(str(path), name).partition("; use -i")[0]
            raise GerundError(error.code, message) from None
