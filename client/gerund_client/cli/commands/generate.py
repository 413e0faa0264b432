"""`gectl generate`."""

import sys
import unicodedata
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import click

from gerund.errors import Code, GerundError
from gerund.wire.generation import Generated
from gerund_client import Client
from gerund_client.cli.app import App, command
from gerund_client.cli.parameters import FiniteRange, model_argument, timeout_option


@command
@model_argument
@click.argument("prompt", required=False)
@click.option("--raw", is_flag=True, help="Continue the prompt, without the chat template.")
@click.option("--system", metavar="TEXT", help="The chat's system message.")
@click.option("--max-tokens", type=click.IntRange(min=1), metavar="N", help="The longest answer.")
@click.option(
    "--temperature", type=FiniteRange(min=0), metavar="T", help="0 is greedy.  [default: 1]"
)
@click.option("--top-p", type=FiniteRange(0, 1), metavar="P", help="Draw from this share only.")
@click.option("--top-k", type=click.IntRange(min=1), metavar="K", help="Draw from so many only.")
@click.option("--seed", type=int, metavar="N", help="The same seed gives the same answer.")
@click.option("--stop", multiple=True, metavar="TEXT", help="End before this. Can be repeated.")
@timeout_option
@click.option("--request-id", metavar="ID", help="Names the request in logs, dumps and reports.")
def main(
    app: App, name: str, prompt: str | None, raw: bool, system: str | None, **options: Any
) -> None:
    """Print what the loaded model NAME answers to PROMPT, or to standard input.

    With no prompt on a terminal, it is a chat. A model without a chat template continues the text.
    """
    if raw and system is not None:
        raise click.UsageError("--system needs the chat template, which --raw leaves out")
    with app.connect() as client:
        talk = _Talk(app, client, name, options)
        if system is not None:
            talk.messages.append({"role": "system", "content": system})
        elif raw or not talk.has_template():
            talk.is_chat = False
        if prompt is None and sys.stdin.isatty():
            _converse(app, talk)
        else:
            talk.answer(_piped_text() if prompt is None else prompt)


class _Talk:
    def __init__(self, app: App, client: Client, name: str, options: dict[str, Any]) -> None:
        self.messages: list[dict[str, str]] = []
        self.is_chat = True
        self._app, self._client, self._name, self._options = app, client, name, options

    def has_template(self) -> bool:
        return bool(self._client.inspect(self._name)["has_chat_template"])

    def answer(self, text: str) -> None:
        """A turn that fails or is interrupted is no part of the conversation."""
        if not text:
            raise GerundError(Code.INVALID_ARGUMENT, "the prompt is empty")
        messages = [*self.messages, {"role": "user", "content": text}]
        asked = {"messages": messages} if self.is_chat else {"prompt": text}
        answer = self._stream(asked | self._options)
        self.messages = [*messages, {"role": "assistant", "content": answer.text}]
        if answer.tripped:
            self._app.warn(
                f"NaN or Inf appeared at {answer.tripped[0]!r}; see `gectl overflow {self._name}`"
            )
        if answer.finish_reason == "length" and not self._options["max_tokens"]:
            self._app.warn("the answer was cut off at the end of the model's context")

    def _stream(self, request: dict[str, Any]) -> Generated:
        line_is_open = False
        try:
            with self._client.generate(self._name, stream=True, **request) as stream:
                for piece in stream:
                    if piece.text and not self._app.json:
                        click.echo(_harmless(piece.text), nl=False)
                        line_is_open = not piece.text.endswith("\n")
        finally:
            if line_is_open:
                click.echo()
        answer = stream.result
        assert answer
        self._app.data({"text": answer.text, **asdict(answer)})
        return answer


def _converse(app: App, talk: _Talk) -> None:
    with suppress(ImportError):
        # Gives `input` line editing and history.
        import readline  # noqa: F401
    click.echo("Ctrl-C stops an answer, and Ctrl-D leaves.", err=True)
    while True:
        try:
            text = input("> ")
        except EOFError:
            click.echo()
            return
        try:
            with suppress(KeyboardInterrupt):
                if text.strip():
                    talk.answer(text)
        except GerundError as error:
            if error.code == Code.NOT_FOUND:
                raise
            app.warn(error.message)


def _piped_text() -> str:
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise GerundError(Code.INVALID_ARGUMENT, f"standard input is not UTF-8: {error}") from None
    return text.replace("\r\n", "\n").removesuffix("\n")


def _harmless(text: str) -> str:
    """A model can write control characters, which a terminal would obey."""
    return "".join(
        ascii(c)[1:-1] if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in text
    )
