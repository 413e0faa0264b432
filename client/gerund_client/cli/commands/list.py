"""`gectl list`."""

import time

from gerund_client.cli.app import ANSWER_SECONDS, App, command
from gerund_client.cli.text import bytes_text, duration_text


@command
def main(app: App) -> None:
    """List the daemon's models."""
    with app.connect() as client:
        models = client.list(timeout=ANSWER_SECONDS)
    app.data([model.to_wire() for model in models])
    if not models:
        app.say("No models. Load one with: gectl load MODEL.onnx")
        return
    app.table(
        ["NAME", "STATE", "DEVICE", ">SIZE", ">REQUESTS", ">AGE"],
        (
            [
                model.name,
                model.state,
                model.options.device,
                bytes_text(model.size),
                f"{model.requests:,}",
                duration_text(max(time.time() - model.loaded_at, 0)) if model.loaded_at else "-",
            ]
            for model in models
        ),
    )
