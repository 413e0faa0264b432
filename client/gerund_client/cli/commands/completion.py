"""`gectl completion`."""

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

from gerund_client.cli.app import App, command


@command
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def main(app: App, shell: str) -> None:
    """Print the script that completes commands, options and model names in SHELL.

    \b
    bash, in ~/.bashrc:  eval "$(gectl completion bash)"
    zsh, in ~/.zshrc:    eval "$(gectl completion zsh)"
    fish:                gectl completion fish > ~/.config/fish/completions/gectl.fish
    """
    completer = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}[shell]
    gectl = click.get_current_context().find_root().command
    script = completer(gectl, {}, "gectl", "_GECTL_COMPLETE").source()
    app.data({"shell": shell, "script": script})
    if not app.json:
        click.echo(script)
