"""One open page. It says what it shows, and is sent each part of that whenever it changes."""

import base64
import json
from collections.abc import Sequence
from contextlib import suppress

import trio
from starlette.websockets import WebSocket, WebSocketDisconnect

from gerund.errors import GerundError
from gerund.wire.codec import Fields
from gerund.wire.models import ModelInfo
from gerund.wire.reports import OverflowGroup
from gerund_client.cli.debug.comparing import Comparison
from gerund_client.cli.text import to_json
from gerund_client.ui.atlas import Atlas
from gerund_client.ui.comparisons import read_comparison
from gerund_client.ui.feeds import Feeds
from gerund_client.ui.graph_page import Focus, GraphPage
from gerund_client.ui.history import Served
from gerund_client.ui.reports import group_rows
from gerund_client.ui.roster import Roster
from gerund_client.ui.sending import Answer, send
from gerund_client.ui.view import View
from gerund_client.ui.workbench import Workbench

_POLL_SECONDS = 1
# Lets the subscriptions of one step all arrive before it is drawn.
_GATHER_SECONDS = 0.04
# The browser may share the model's cores, so it rests for this many times as long as it drew.
_REST_FACTOR, _LONGEST_REST = 12, 2.0


async def serve_tab(bench: Workbench, socket: WebSocket) -> None:
    """Until the page closes, which ends all that it asked for."""
    await socket.accept()
    async with trio.open_nursery() as nursery:
        tab = _Tab(bench, socket, nursery)
        async for text in socket.iter_text():
            # It may hold a large file.
            tab.hear(await trio.to_thread.run_sync(json.loads, text))
        nursery.cancel_scope.cancel()


class _Tab:
    def __init__(self, bench: Workbench, socket: WebSocket, nursery: trio.Nursery) -> None:
        self._bench, self._socket, self._nursery = bench, socket, nursery
        self._view = View()
        self._roster = Roster(bench.client)
        self._feeds = Feeds(bench.client, bench.history, nursery, self._changed)
        # Of the model in view.
        self._graph: GraphPage | None = None
        self._groups: Sequence[OverflowGroup] = ()
        self._problem = self._comparison_problem = ""
        self._studying = trio.CancelScope()
        self._sending = trio.CancelScope()
        self._dirty, self._drawn, self._polled = trio.Event(), trio.Event(), trio.Event()
        # Anything that the user does ends a rest.
        self._drawing_seconds, self._rest = 0.0, trio.CancelScope()
        # Held while a view is turned into subscriptions.
        self._focusing = trio.Lock()
        nursery.start_soon(self._keep_polling)
        nursery.start_soon(self._keep_drawing)

    def hear(self, message: Fields) -> None:
        if "drawn" in message:
            self._drawing_seconds = message["drawn"]
            self._drawn.set()
            return
        self._rest.cancel()
        if "view" in message:
            before, self._view = self._view, View.from_page(message["view"])
            if before.model != self._view.model:
                self._graph, self._groups = None, ()
                self._problem = self._comparison_problem = ""
                self._studying.cancel()
                self._studying = trio.CancelScope()
                self._nursery.start_soon(self._keep_studying, self._studying, self._view.model)
            # A hidden page draws nothing, so this cannot wait until it has drawn.
            if self._view.hidden:
                self._feeds.follow(())
            self._changed()
        elif "send" in message:
            self._sending.cancel()
            self._sending = trio.CancelScope()
            self._nursery.start_soon(self._send, self._sending, message["send"])
        elif "comparison" in message:
            self._nursery.start_soon(self._open_comparison, message["comparison"])

    def _changed(self) -> None:
        self._dirty.set()

    @property
    def _info(self) -> ModelInfo | None:
        return self._roster.models.get(self._view.model)

    async def _keep_polling(self) -> None:
        while True:
            await self._roster.poll()
            polled, self._polled = self._polled, trio.Event()
            polled.set()
            self._changed()
            await trio.sleep(_POLL_SECONDS)

    async def _keep_studying(self, scope: trio.CancelScope, name: str) -> None:
        """Keeps the model's graph and reports up to date. Its worker may be slow to answer."""
        with scope:
            while name:
                polled, info = self._polled, self._info
                try:
                    if info and info.state == "ready" and not self._is_known(info):
                        await self._learn_graph(name)
                    self._groups, self._problem = await self._bench.client.overflows(name), ""
                except GerundError as error:
                    self._problem = error.message
                self._changed()
                await polled.wait()

    def _is_known(self, info: ModelInfo) -> bool:
        return self._graph is not None and self._graph.loaded_at == info.loaded_at

    async def _learn_graph(self, name: str) -> None:
        loaded_at = self._roster.models[name].loaded_at
        outline = await self._bench.client.outline(name)

        def build() -> GraphPage:
            model = Served(name, outline.checksum)
            return GraphPage(self._bench, model, loaded_at, Atlas(outline))

        self._graph = await trio.to_thread.run_sync(build, abandon_on_cancel=True)
        self._changed()

    async def _keep_drawing(self) -> None:
        """Nothing is sent until the page has drawn what came before, so a slow one skips ahead."""
        sent: Fields = {}
        with suppress(WebSocketDisconnect):
            while True:
                await self._dirty.wait()
                await trio.sleep(_GATHER_SECONDS)
                was_asked = self._rest.cancel_called
                self._dirty, self._rest = trio.Event(), trio.CancelScope()
                parts = await self._parts()
                names = parts.keys() | sent.keys()
                changes = {n: parts.get(n) for n in names if parts.get(n) != sent.get(n)}
                sent = parts
                if changes:
                    self._drawn = trio.Event()
                    await self._socket.send_text(to_json(changes))
                    await self._drawn.wait()
                if changes and not was_asked:
                    with self._rest:
                        await trio.sleep(min(_REST_FACTOR * self._drawing_seconds, _LONGEST_REST))

    async def _parts(self) -> Fields:
        view, roster, parts = self._view, self._roster, {}
        async with self._focusing:
            graph, focus = await self._follow(view)
        if graph and focus:
            parts = await graph.parts(focus, self._groups)
        is_swapped = graph and self._info and not self._is_known(self._info)
        is_live = self._feeds.are_live and not is_swapped
        compared = self._bench.comparisons.get(view.model)
        return parts | {
            "view": view,
            "daemon": {"socket": str(self._bench.client.socket_path), "problem": roster.problem},
            "models": roster.rows() if roster.has_polled else None,
            "notices": list(roster.notices),
            "obstacle": self._obstacle(),
            "feeds": {"live": is_live, "count": len(self._feeds), "problem": self._feeds.problem},
            "groups": group_rows(self._groups),
            "comparison": {"number": compared and compared[0], "problem": self._comparison_problem},
        }

    async def _follow(self, view: View) -> tuple[GraphPage | None, Focus | None]:
        """Subscribe to what the view shows."""
        graph, info = self._graph, self._info
        if not (graph and view.shows_graph and info and info.state != "stored"):
            self._feeds.follow(())
            return None, None
        focus = await graph.focus(view)
        # The page may have been hidden meanwhile, and then asks for no further drawing.
        is_wanted = self._is_known(info) and not self._view.hidden
        self._feeds.follow(graph.selections(focus) if is_wanted else ())
        return graph, focus

    def _obstacle(self) -> str | None:
        """Why the model in view has no graph to show, and what to do about it."""
        name, info = self._view.model, self._info
        if not name or not self._roster.has_polled or self._roster.problem:
            return None
        if info is None:
            return f"No model is called {name}. It shows here once `gectl load` has loaded it."
        if info.state == "stored":
            return f"{name} is stored, and not loaded. `gectl load --stored {name}` starts it."
        if info.state == "failed":
            return f"{name} has failed: {info.last_error}. Load it again with `gectl load`."
        return self._problem or None

    async def _send(self, scope: trio.CancelScope, form: Fields | None) -> None:
        """Without a form, the last request goes again."""
        bench, graph, info = self._bench, self._graph, self._info
        last = bench.answers.get(self._view.model)
        if not (graph and info and (form := form or (last.form if last else None))):
            return
        answer = Answer(graph.model, f"{bench.own_requests}{next(bench.numbers)}", form)
        bench.answers[info.name] = answer
        self._changed()
        with scope:
            await send(
                bench.client, info, graph.atlas.outline.text, answer, self._get_ready, self._changed
            )

    async def _get_ready(self) -> None:
        """A request's steps are seen only by the subscriptions that are live before it."""
        async with self._focusing:
            await self._follow(self._view)
        await self._feeds.settle()

    async def _open_comparison(self, file: Fields) -> None:
        def read() -> Comparison:
            return read_comparison(file["name"], base64.b64decode(file["content"]))

        model, bench = self._view.model, self._bench
        try:
            bench.comparisons[model] = next(bench.numbers), await trio.to_thread.run_sync(read)
            self._comparison_problem = ""
        except GerundError as error:
            self._comparison_problem = error.message
        self._changed()
