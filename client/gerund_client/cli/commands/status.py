"""`gectl status`."""

import click

from gerund_client.cli.app import ANSWER_SECONDS, App, command
from gerund_client.cli.text import bytes_text, duration_text

_COUNTERS = ("queued", "requests", "failures", "overflows", "restarts")


@command
@click.option("--limits", is_flag=True, help="Also show the limits in force.")
def main(app: App, limits: bool) -> None:
    """Show the daemon's health, and each model's counters and last error."""
    with app.connect() as client:
        status = client.status(timeout=ANSWER_SECONDS)
    app.data(status)
    models = status["models"]
    app.facts(
        {
            "Daemon": f"gerundd {status['version']}, pid {status['pid']}",
            "Uptime": duration_text(status["uptime"]),
            "Socket": status["socket"],
            "State": status["state_dir"],
            "Connections": status["connections"],
            "Held": bytes_text(status["held_bytes"]),
            "Models": len(models),
        }
    )
    if models:
        app.say()
        app.table(
            ["MODEL", "STATE", ">PID", *(f">{key.upper()}" for key in _COUNTERS)],
            (
                [m["name"], m["state"], m["worker_pid"] or "-", *(f"{m[k]:,}" for k in _COUNTERS)]
                for m in models
            ),
        )
    for model in models:
        if model["last_error"]:
            app.say(f"Last error of {model['name']}: {model['last_error']}")
    if limits:
        app.say()
        app.table(["LIMIT", ">VALUE"], status["limits"].items())
