"""The browser page: how fast it opens, what it costs a busy model, and whether it leaks.

python -m benchmarks.page [--minutes 30] runs the check of memory, which is too long for the rest.
"""

import argparse
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import onnx
from onnx import helper, numpy_helper
from playwright.sync_api import Browser, Page

from benchmarks.debug_overhead import overhead
from benchmarks.footprint import resident_bytes
from benchmarks.models import model_path, sample_inputs
from benchmarks.processor import processor
from benchmarks.setting import Setting
from gerund.graph import Array
from tests.daemon.harness import Daemon
from tests.ui.browser import Ui, chromium, new_page, visit

LAYERS, WIDTH = 300, 32
BLOCK_SECONDS = 3
SOFTMAX = "/encoder/layer.3/attention/self/Softmax"
VIEWS = {
    "the whole model": {},
    "one layer, with its hidden values": {"fold": "encoder.layer.3"},
    "that layer and a heat map of its attention": {"op": SOFTMAX},
}
# Pans for three seconds, and gives the milliseconds between frames.
_PANNING = """async () => {
    const graph = document.getElementById("graph"), gaps = [];
    for (let last = await new Promise(requestAnimationFrame); gaps.length < 180;) {
        graph.dispatchEvent(new WheelEvent("wheel", {deltaY: gaps.length % 90 < 45 ? 20 : -20}));
        const now = await new Promise(requestAnimationFrame);
        gaps.push(now - last);
        last = now;
    }
    return gaps;
}"""


def page_opening(setting: Setting) -> Iterator[str]:
    daemon, inputs = setting.daemon, {"x": np.ones((8, WIDTH), np.float32)}
    yield "| 3,000 operators | Opens in | A fold opens in | Frames while panning: median, 95% |"
    yield "|---|---|---|---|"
    with daemon.client() as client, Ui(daemon) as ui, chromium() as browser:
        for label, separator in (("In 300 modules", "/"), ("With no modules", "_")):
            onnx.save(_deep_model(separator), path := daemon.folder / "deep.onnx")
            client.load(path, "deep", threads=setting.threads)
            opening, entering, gaps = [], [], []
            for _ in range(setting.rounds):
                with new_page(browser) as page:
                    started = time.perf_counter()
                    page.goto(ui.address(model="deep"))
                    page.wait_for_selector(".box")
                    opening.append(time.perf_counter() - started)
                    with _traffic(daemon, "deep", inputs, pause=0.05):
                        page.wait_for_selector(".box .figure:not(:empty)")
                        gaps += page.evaluate(_PANNING)
                    started = time.perf_counter()
                    page.locator(".box.fold").first.click()
                    page.wait_for_selector("#trail a + a")
                    entering.append(time.perf_counter() - started)
            frames = f"{statistics.median(gaps):.0f} ms, {np.percentile(gaps, 95):.0f} ms"
            yield f"| {label} | {max(opening):.2f} s | {max(entering):.2f} s | {frames} |"
        client.unload("deep")


def _deep_model(separator: str) -> onnx.ModelProto:
    """Residual layers of ten operators."""
    steps = ("MatMul", "Add", "Tanh", "MatMul", "Add", "Sigmoid", "Mul", "Neg", "Softmax", "Add")
    draw, nodes, weights, last = np.random.default_rng(0), [], [], "x"
    for layer in range(LAYERS):
        start = last
        for number, kind in enumerate(steps):
            name = separator.join(("", f"layers.{layer}", f"{kind}{number}"))
            operands = [last, start] if kind == "Mul" or number == 9 else [last]
            if len(operands) == 1 and kind in ("MatMul", "Add"):
                values = draw.normal(0, 0.1, (WIDTH,) * (1 + (kind == "MatMul")))
                weights.append(numpy_helper.from_array(values.astype(np.float32), f"{name}.weight"))
                operands.append(weights[-1].name)
            nodes.append(helper.make_node(kind, operands, [last := f"{name}.output"], name))
    ends = (helper.make_tensor_value_info(n, 1, ["rows", WIDTH]) for n in ("x", last))
    graph = helper.make_graph(nodes, "deep", [next(ends)], [next(ends)], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def page_overlay(setting: Setting) -> Iterator[str]:
    daemon, inputs = setting.daemon, sample_inputs("minilm")
    yield "| The page shows | Time of a request |\n|---|---|"
    with (
        daemon.client() as client,
        Ui(daemon) as ui,
        chromium() as browser,
        new_page(browser) as page,
    ):
        client.load(model_path("minilm"), "watched", threads=setting.threads)

        def mean_seconds(seconds: float) -> float:
            started, count = time.perf_counter(), 0
            while (spent := time.perf_counter() - started) < seconds:
                client.infer("watched", inputs)
                count += 1
            return spent / count

        def closed() -> float:
            page.goto("about:blank")
            mean_seconds(1)
            return mean_seconds(BLOCK_SECONDS)

        for label, view in VIEWS.items():

            def shown(view: dict[str, str] = view) -> float:
                visit(page, ui, model="watched", **view)
                # Past a subscription's first burst, and the compiling of its kernels.
                mean_seconds(5)
                return mean_seconds(BLOCK_SECONDS)

            yield f"| {label.capitalize()} | {overhead(closed, shown, setting.rounds)} |"
        client.unload("watched")


@contextmanager
def _traffic(daemon: Daemon, name: str, inputs: dict[str, Array], pause: float) -> Iterator[None]:
    def keep_sending() -> None:
        with daemon.client() as client:
            while not stop.wait(pause):
                client.infer(name, inputs)

    stop = threading.Event()
    (thread := threading.Thread(target=keep_sending)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _page_memory(browser: Browser, page: Page) -> str:
    """After a collection: the renderer's resident memory, its scripts' heap and its DOM nodes."""
    session, whole = page.context.new_cdp_session(page), browser.new_browser_cdp_session()

    def sample() -> tuple[int, int]:
        session.send("HeapProfiler.collectGarbage")
        heap = session.send("Runtime.getHeapUsage")["usedSize"]
        return session.send("Memory.getDOMCounters")["nodes"], heap

    # A redraw can fall between the collection and the count, and leave its garbage in it.
    nodes, heap = min(sample() for _ in range(3))
    processes = whole.send("SystemInfo.getProcessInfo")["processInfo"]
    renderer = max(resident_bytes(p["id"]) for p in processes if p["type"] == "renderer")
    session.detach()
    whole.detach()
    return f"{renderer / 1e6:.0f} MB | {heap / 1e6:.1f} MB | {nodes:,}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.page", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    minutes = parser.parse_args().minutes
    with (
        Daemon() as daemon,
        daemon.client() as client,
        Ui(daemon) as ui,
        chromium() as browser,
        new_page(browser) as page,
    ):
        client.load(model_path("minilm"), "watched", threads=1)
        visit(page, ui, model="watched", op=SOFTMAX)
        print(f"{processor()}\n\n| Minute | Server | Renderer | Its heap | DOM nodes | Requests |")
        with _traffic(daemon, "watched", sample_inputs("minilm", 1, 32), pause=0.1):
            for part in range(1, 7):
                page.wait_for_timeout(minutes * 10_000)
                figures = (
                    f"{resident_bytes(ui.process.pid) / 1e6:.0f} MB | {_page_memory(browser, page)}"
                )
                requests = client.list()[0].requests
                print(f"| {part * minutes / 6:g} | {figures} | {requests:,} |", flush=True)


if __name__ == "__main__":
    main()
