"""Turns a request's prompt into tokens, and refuses one that the model cannot take."""

from typing import NamedTuple

from gerund.errors import Code, GerundError
from gerund.runtime.decoding import cache_bytes_per_token
from gerund.runtime.model import LoadedModel
from gerund.wire.codec import Fields
from gerund.wire.generation import GenerationRequest
from gerund_daemon.worker.generation.language import Language
from gerund_daemon.worker.generation.requests import Request

# For a model that does not say.
_USUAL_CONTEXT = 2048


class Context(NamedTuple):
    """The most tokens that a sequence may have, and how a longer prompt is refused."""

    tokens: int
    code: str
    reason: str


def usable_context(model: LoadedModel, language: Language, cache_bytes: int) -> Context:
    own, fitting = language.context or _USUAL_CONTEXT, cache_bytes // cache_bytes_per_token(model)
    if fitting < own:
        reason = f"max_cache_bytes is {cache_bytes}, which holds {fitting} of this model's"
        return Context(fitting, Code.RESOURCE_EXHAUSTED, reason)
    reason = "the model's context is" if language.context else "a model that names no context gets"
    return Context(own, Code.INVALID_ARGUMENT, f"{reason} {own}")


def read_request(fields: Fields, language: Language, vocabulary: int, context: Context) -> Request:
    wanted = GenerationRequest.from_wire(fields)
    if wanted.prompt is None:
        prompt = language.encode_chat(wanted.messages or ())
    elif isinstance(wanted.prompt, str):
        prompt = language.encode_prompt(wanted.prompt)
    else:
        prompt = list(wanted.prompt)
    if not prompt:
        raise GerundError(Code.INVALID_ARGUMENT, "the prompt has no tokens")
    if len(prompt) >= context.tokens:
        message = f"the prompt has {len(prompt)} tokens, and leaves no room for an answer"
        raise GerundError(context.code, f"{message}: {context.reason}")
    for name, tokens in (("the prompt", prompt), ("'logit_bias'", map(int, wanted.logit_bias))):
        if (highest := max(tokens, default=0)) >= vocabulary:
            raise GerundError(
                Code.INVALID_ARGUMENT,
                f"{name} holds the token {highest}; the model's ids end at {vocabulary - 1}",
            )
    most = min(context.tokens, len(prompt) + (wanted.max_tokens or context.tokens))
    return Request(fields, wanted, prompt, most)
