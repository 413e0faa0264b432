"""The bodies of `/v1/completions` and `/v1/chat/completions`, as `generate` calls."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gerund.errors import Code, GerundError
from gerund.wire.codec import Fields
from gerund.wire.generation import MOST_ALTERNATIVES, MOST_CHOICES, MOST_TOKENS, GenerationRequest
from gerund_daemon.frontends.http.openai.parameters import Parameters, shown
from gerund_daemon.frontends.inference_protocol.requests import invalid

# These have the same names and meanings in a `generate` call, which checks them.
_SAMPLING = (
    *("temperature", "top_p", "top_k", "seed", "stop", "n"),
    *("presence_penalty", "frequency_penalty", "logit_bias", "stream"),
)
_ROLES = ("system", "developer", "user", "assistant")
# OpenAI's default for a completion. A chat has none.
_COMPLETION_TOKENS = 16


@dataclass(frozen=True, slots=True)
class Asked:
    model: str
    # One for each prompt. They differ in nothing else.
    calls: list[GenerationRequest]
    stream_usage: bool


@contextmanager
def naming_prompt(index: int, prompts: int) -> Iterator[None]:
    """An error about one of several prompts says which."""
    try:
        yield
    except GerundError as error:
        if prompts == 1 or not error.message.startswith(("'prompt'", "the prompt")):
            raise
        raise GerundError(error.code, f"{error.message} (the prompt at index {index})") from None


def read_completion(fields: Fields) -> Asked:
    given = Parameters(fields)
    prompts = given.take("prompt", required=True)
    if not (isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list)):
        prompts = [prompts]
    if None in prompts:
        raise invalid(f"'prompt' holds null at index {prompts.index(None)}")
    choices = given.take("n", int)
    if len(prompts) > 1 and len(prompts) * max(choices or 1, 1) > MOST_CHOICES:
        message = (
            f"'prompt' has {len(prompts)} prompts, and a request {MOST_CHOICES} choices at most"
        )
        raise invalid(message)
    if (best_of := given.take("best_of", int)) not in (None, 1, choices):
        message = f"'best_of' is not supported, except as equal to n; it is {best_of}"
        raise GerundError(Code.UNSUPPORTED, message)
    limit = given.take("max_tokens")
    shared = {
        "n": choices,
        "max_tokens": _COMPLETION_TOKENS if limit is None else limit,
        "logprobs": given.take("logprobs", int),
    }
    return _asked(given, [shared | {"prompt": prompt} for prompt in prompts])


def read_chat(fields: Fields) -> Asked:
    given = Parameters(fields)
    listed = given.take("messages", list, required=True)
    messages = [_message(message, f"messages[{i}]") for i, message in enumerate(listed)]
    older, newer = given.take("max_tokens"), given.take("max_completion_tokens", int)
    if newer is not None and newer < 1:
        raise invalid(f"'max_completion_tokens' must be at least 1, not {newer}")
    scored, alternatives = given.take("logprobs", bool), given.take("top_logprobs", int) or 0
    if not 0 <= alternatives <= MOST_ALTERNATIVES:
        raise invalid(f"'top_logprobs' must be 0 to {MOST_ALTERNATIVES}, not {alternatives}")
    if alternatives and not scored:
        raise invalid("'top_logprobs' needs 'logprobs' to be true")
    call = {
        "messages": messages,
        "max_tokens": newer or older,
        "logprobs": alternatives if scored else None,
    }
    return _asked(given, [call])


def _asked(given: Parameters, calls: list[Fields]) -> Asked:
    model = given.take("model", str, required=True)
    shared = {key: given.take(key) for key in _SAMPLING}
    # Each prompt gets a copy, so a small request could grow to gigabytes.
    if isinstance(biases := shared["logit_bias"], dict) and len(calls) * len(biases) > MOST_TOKENS:
        raise invalid(
            f"'logit_bias' has {len(biases)} entries for each of {len(calls)} prompts, "
            f"and a request {MOST_TOKENS} in all at most"
        )
    # vLLM's other way to say no limit.
    if shared["top_k"] == -1:
        shared["top_k"] = 0
    shared["ignore_stop_tokens"] = given.take("ignore_eos", bool)
    options = Parameters(given.take("stream_options", dict) or {}, "stream_options")
    stream_usage = bool(options.take("include_usage", bool))
    options.finish()
    given.finish()
    checked = []
    for index, call in enumerate(calls):
        with naming_prompt(index, len(calls)):
            checked.append(GenerationRequest.from_wire(shared | call))
    return Asked(model, checked, stream_usage)


def _message(message: object, place: str) -> Fields:
    given = Parameters(message, place)
    role, name = given.take("role", str, required=True), given.take("name", str)
    content = given.take("content")
    if role not in _ROLES:
        raise invalid(f"'{place}.role' must be one of {', '.join(_ROLES)}, not {shown(role)}")
    given.finish()
    if isinstance(content, list):
        content = "".join(_text(part, f"{place}.content[{i}]") for i, part in enumerate(content))
    elif not isinstance(content, str):
        raise invalid(
            f"'{place}.content' must be a string or a list of parts, not {shown(content)}"
        )
    return {"role": role, "content": content} | ({"name": name} if name else {})


def _text(part: object, place: str) -> str:
    given = Parameters(part, place)
    if (kind := given.take("type", str, required=True)) != "text":
        message = f"'{place}.type' is {shown(kind)}, and only text is supported"
        raise GerundError(Code.UNSUPPORTED, message)
    text: str = given.take("text", str, required=True)
    given.finish()
    return text
