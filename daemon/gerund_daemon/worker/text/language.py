"""What generation needs of a model's text settings: prompts as tokens, and tokens as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from gerund.errors import Code, GerundError
from gerund.format.text import TextSettings
from gerund_daemon.worker.text.template import ChatTemplate
from gerund_daemon.worker.text.tokenizer import MOST_CHARACTERS_PER_TOKEN, Tokenizer

# Some templates make a special token of the role, so it cannot be free text.
_ROLES = ("system", "developer", "user", "assistant", "tool")
# Bounds a prompt's characters when the folder gives no context.
_LONGEST_CONTEXT = 2**17


class ModelLanguage:
    def __init__(self, settings: TextSettings) -> None:
        self.settings = settings
        self.tokenizer = Tokenizer(settings.tokenizer, settings.special_tokens.values())
        self._template = ChatTemplate(settings.chat_template, settings.special_tokens)
        self.context = settings.context
        self._most_characters = (self.context or _LONGEST_CONTEXT) * MOST_CHARACTERS_PER_TOKEN
        # A chat model's turn ends with the tokenizer's last token, which its config may not list.
        end = self.tokenizer.token_id(settings.special_tokens.get("eos_token", ""))
        self.stop_tokens = frozenset([*settings.stop_tokens, *([] if end is None else [end])])

    def encode_prompt(self, text: str) -> list[int]:
        """A special token in the text is that token, since the caller writes the whole prompt."""
        self._check_length("the prompt has", len(text))
        return self.tokenizer.encode(text, framed=True)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        if not self.settings.chat_template:
            message = "this model has no chat template, so it takes a prompt and not messages"
            raise GerundError(Code.INVALID_ARGUMENT, message)
        read = [_read_message(index, message) for index, message in enumerate(messages)]
        self._check_length("the messages have", sum(len(v) for m in read for v in m.values()))
        escaped = [{key: self.tokenizer.escape(text) for key, text in m.items()} for m in read]
        if "developer" not in self.settings.chat_template:
            # OpenAI's newer name for the same role.
            escaped = [m | {"role": "system"} if m["role"] == "developer" else m for m in escaped]
        prompt = self._template.render(escaped, self._most_characters)
        self._check_length("the chat template wrote at least", len(prompt))
        return self.tokenizer.encode_escaped(prompt)

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids)

    def token_bytes(self, token: int) -> bytes:
        return self.tokenizer.token_bytes(token)

    def _check_length(self, subject: str, characters: int) -> None:
        if characters > self._most_characters:
            raise GerundError(
                Code.INVALID_ARGUMENT,
                f"{subject} {characters:,} characters, far more than fit the context of "
                f"{self.context or _LONGEST_CONTEXT} tokens",
            )


def _read_message(index: int, message: Mapping[str, Any]) -> dict[str, str]:
    if (role := message.get("role")) not in _ROLES:
        problem = f"messages[{index}].role is {role!r:.80}, and must be one of {', '.join(_ROLES)}"
        raise GerundError(Code.INVALID_ARGUMENT, problem)
    read = {key: value for key, value in message.items() if value is not None}
    for key in ("content", *read):
        if not isinstance(value := read.get(key), str):
            problem = f"messages[{index}].{key} must be a string, not {value!r:.80}"
            raise GerundError(Code.INVALID_ARGUMENT, problem)
    return read
