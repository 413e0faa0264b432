"""`gectl ui`."""

from functools import partial
from importlib.util import find_spec

import click

from gerund.errors import Code, GerundError
from gerund_client.cli.app import App, command

_PACKAGES = ("fast_sugiyama", "hypercorn", "plotly", "starlette")


@command
@click.option("--no-open", is_flag=True, help="Print the address, and open no browser.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, help="On 127.0.0.1.  [default: a free one]"
)
def main(app: App, no_open: bool, port: int) -> None:
    """Watch the daemon's models in a browser, until Ctrl-C.

    The address holds a token. Whoever has it can see the daemon's traffic, and send requests.
    """
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        message = f"gectl ui needs {', '.join(missing)}: install gerund[ui]"
        raise GerundError(Code.UNSUPPORTED, message)
    import trio

    from gerund_client.ui.server import serve_page

    def announce(url: str) -> None:
        app.data({"url": url})
        app.say(url)

    trio.run(partial(serve_page, app.socket, port, announce, opens_browser=not no_open))
