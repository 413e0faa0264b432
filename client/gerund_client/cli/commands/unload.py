"""`gectl unload`."""

import click

from gerund_client.cli.app import App, command
from gerund_client.cli.parameters import model_argument


@command
@model_argument
@click.option("--keep", is_flag=True, help="Keep it stored, for `gectl load --stored NAME`.")
def main(app: App, name: str, keep: bool) -> None:
    """Let the model NAME finish its requests, then remove it from the daemon."""
    with app.connect() as client, app.working(f"Unloading {name}"):
        client.unload(name, keep_stored=keep)
    app.data({"name": name, "stored": keep})
    app.say(f"Unloaded {name}{'; it is still stored' if keep else ''}")
