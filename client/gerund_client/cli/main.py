"""The entry point of `gectl`: finds the command, and turns every failure into one message."""

import importlib
import os
import sys
import traceback
from collections.abc import Sequence
from difflib import get_close_matches
from types import MappingProxyType

import click
from click.shell_completion import CompletionItem

from gerund.errors import Code, GerundError
from gerund_client.cli.app import App, common_options
from gerund_client.cli.text import printable, to_json

# Each is `main` in the module of that name under `commands`. The summaries live here so that
# help and completion import none of them.
COMMANDS = MappingProxyType(
    {
        "serve": "Run a daemon in the foreground with these models loaded.",
        "compile": "Compile an ONNX model to a .gem file.",
        "inspect": "Show a model's inputs, outputs, operators and plan.",
        "load": "Load a model into the daemon, or swap one in place.",
        "unload": "Remove a model from the daemon.",
        "list": "List the daemon's models.",
        "status": "Show the daemon's health and counters.",
        "infer": "Run a loaded model once.",
        "generate": "Have a loaded model answer a prompt, or chat with it.",
        "embed": "Turn texts into vectors with a loaded model.",
        "run": "Run a model file once, without a daemon.",
        "ui": "Watch the loaded models in a browser.",
        "dump": "Stream a loaded model's tensors or their statistics.",
        "overflow": "Show which operators made NaN or Inf.",
        "watch": "Check a loaded model's traffic for a condition or for drift.",
        "compare": "Find the first operator at which two runs diverge.",
        "record": "Save a loaded model's requests with their answers.",
        "tune": "Convert a model to float16 or int8, within a tolerance.",
        "profile": "Show where a loaded model spends its time.",
        "bench": "Measure a loaded model's throughput and latency.",
        "completion": "Print the completion script for a shell.",
    }
)
FAILED, WRONG_USAGE, INTERRUPTED = 1, 2, 130


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if near := not ctx.resilient_parsing and get_close_matches(cmd_name, COMMANDS, 1):
                ctx.fail(f"No such command {cmd_name!r}. Did you mean {near[0]!r}?")
            return None
        module = importlib.import_module(f"gerund_client.cli.commands.{cmd_name}")
        command: click.Command = module.main
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        return [
            CompletionItem(name, help=summary)
            for name, summary in COMMANDS.items()
            if name.startswith(incomplete)
        ] + click.Command.shell_complete(self, ctx, incomplete)


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@common_options
@click.version_option(package_name="gerund", message="%(prog)s %(version)s")
def gectl() -> None:
    """Load ONNX models into a Gerund daemon, run them, and look inside them while they serve."""


def main() -> None:
    sys.exit(run(sys.argv[1:]))


def run(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit status."""
    app = App(arguments)
    try:
        status = gectl.main(arguments, "gectl", standalone_mode=False, obj=app)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return WRONG_USAGE
    except (click.Abort, KeyboardInterrupt):
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more on its way out, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except Exception as error:
        if os.environ.get("GERUND_TRACEBACK"):
            traceback.print_exc()
        # Parsing may have failed before it reached the flag.
        _report(error, as_json=app.json or "--json" in arguments)
        return WRONG_USAGE if isinstance(error, click.UsageError) else FAILED
    return status if isinstance(status, int) else 0


def _report(error: Exception, *, as_json: bool) -> None:
    code, message = _explain(error)
    if as_json:
        click.echo(to_json({"error": {"code": code, "message": message}}))
        return
    lines = "\n  ".join(printable(line) for line in message.split("\n"))
    click.echo(f"gectl: {lines}", err=True)
    if isinstance(error, click.UsageError) and error.ctx:
        click.echo(f"Try '{error.ctx.command_path} --help'.", err=True)


def _explain(error: Exception) -> tuple[str, str]:
    match error:
        case GerundError():
            return error.code, error.message
        case click.ClickException():
            return "usage", error.format_message()
        case MemoryError():
            return Code.RESOURCE_EXHAUSTED, f"out of memory: {error}".removesuffix(": ")
        case OSError(strerror=str(reason)):
            return "io_error", f"{error.filename}: {reason}" if error.filename else reason
    return Code.INTERNAL, (
        f"internal error: {type(error).__name__}: {error} (GERUND_TRACEBACK=1 shows where)"
    )
