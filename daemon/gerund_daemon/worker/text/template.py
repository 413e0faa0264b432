"""A chat template in Jinja's sandbox, with the settings and helpers that transformers gives it."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gerund.errors import Code, GerundError
from gerund_daemon.worker.text.bounds import OutOfTime, bounded

# Real templates take milliseconds, and every other sequence waits meanwhile.
_CPU_SECONDS = 2
_MEMORY_BYTES = 256 << 20


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        self._source, self._variables = source, variables

    def render(self, messages: Sequence[Mapping[str, Any]], most_characters: int) -> str:
        """The prompt for the assistant's next turn. It stops soon after `most_characters`."""
        try:
            with bounded(_CPU_SECONDS, _MEMORY_BYTES):
                return self._render(messages, most_characters)
        except GerundError:
            raise
        except OutOfTime:
            problem = f"was stopped after {_CPU_SECONDS} s; it may loop without end"
        except MemoryError:
            problem = f"was stopped at {_MEMORY_BYTES >> 20} MiB of memory"
        except jinja2.TemplateSyntaxError as error:
            problem = f"is not valid at line {error.lineno}: {error.message}"
        except Exception as error:
            problem = f"failed on these messages: {type(error).__name__}: {str(error)[:500]}"
        raise GerundError(Code.INVALID_ARGUMENT, f"the model's chat template {problem}")

    def _render(self, messages: Sequence[Mapping[str, Any]], most_characters: int) -> str:
        given = {"messages": messages, "tools": None, "documents": None}
        pieces, length = [], 0
        for piece in self._template.generate(self._variables, **given, add_generation_prompt=True):
            pieces.append(piece)
            if (length := length + len(piece)) > most_characters:
                break
        return "".join(pieces)

    @cached_property
    def _template(self) -> jinja2.Template:
        """Compiled on first use, so that a faulty template costs the model nothing but chats."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": _time_now}
        return environment.from_string(self._source, helpers)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, indent: Any = None, **layout: Any) -> str:
    """Unlike Jinja's own filter, this keeps the order of keys and escapes nothing for HTML."""
    known = {key: layout[key] for key in ("separators", "sort_keys") if key in layout}
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **known)


def _refuse(reason: object) -> NoReturn:
    message = f"the model's chat template refuses these messages: {str(reason)[:500]}"
    raise GerundError(Code.INVALID_ARGUMENT, message)


def _time_now(layout: str) -> str:
    return datetime.now().strftime(layout)
