"""What people do with the page, in Chromium and on a real daemon."""

import json
import re
import shlex
import zipfile
from contextlib import chdir

import numpy as np
import pytest
from onnx import helper
from playwright.sync_api import expect

from gerund_client.cli.text import duration_text
from tests.cli.gectl import gectl
from tests.daemon.harness import wait_until
from tests.debug.gectl_process import Watching
from tests.debug.networks import every_value, image, save, transformer, vector
from tests.distances import relative_l2
from tests.runtime.support import parse
from tests.text.folders import (
    END,
    START,
    chat_files,
    ids_of,
    sentence_files,
    tiny_encoder,
    write,
)
from tests.ui.browser import box, downloaded, heat_map, send_file, send_text, settle, visit

MARKUP = "<img src=x onerror=alert(1)>[*]"


def modular(nudge=0.0):
    """The transformer, with a stem and an attention as PyTorch's exporter would mark them."""
    model = transformer(nudge)
    for number, node in enumerate(model.graph.node[:17]):
        module = "stem" if number < 6 else "block.0" if number < 9 else "block.1.attention"
        notes = {
            "pkg.torch.onnx.name_scopes": repr(["", module, node.op_type]),
            "pkg.torch.onnx.stack_trace": f'File "net.py", line {100 + number}, in forward',
        }
        helper.set_metadata_props(node, notes)
    return model


@pytest.fixture(scope="module")
def net(client, daemon):
    return client.load(save(modular(), daemon.folder / "net")).name


@pytest.fixture(scope="module")
def logs(client, daemon):
    model = parse("""net (float[n] x) => (float[n] y) {
        wide = Mul(x, x)  moved = Add(wide, x)  logged = Log(moved)  y = Neg(logged) }""")
    log, last = model.graph.node[2:]
    log.name = log.output[0] = last.input[0] = MARKUP
    return client.load(save(model, daemon.folder / "logs"), optimisation=0).name


def figure(page, name):
    return box(page, name).locator(".figure")


def statistics(page):
    return page.locator("#tensor td")


def test_the_list_has_each_models_state_rate_latency_and_overflows(page, ui, client, net, logs):
    visit(page, ui)
    cells = page.get_by_role("row").filter(has_text=logs).get_by_role("cell")
    (before,) = (model for model in client.list() if model.name == logs)
    for inputs in (vector(1), vector(-0.5), vector(2)):
        client.infer(logs, inputs)
    counts = [str(before.requests + 3), "0", str(before.overflows + 1)]
    latency = re.compile(r"^[\d.]+ (µs|ms|s)$")
    expect(cells).to_have_text(
        [logs, "ready", "cpu", re.compile("B$"), re.compile(r"^[\d,]+\.\d$"), latency, *counts]
    )
    wait_until(
        lambda: client.infer(logs, vector(1)) and float(cells.nth(4).inner_text().replace(",", ""))
    )
    page.get_by_role("link", name=net, exact=True).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(net)


def test_the_graph_is_folded_by_module_and_can_be_walked_searched_and_zoomed(page, ui, net):
    visit(page, ui, model=net)
    titles = page.locator(".box:not(.outside) .title")
    expect(titles).to_have_text(
        ["image", "stem", "MatMul", "Add", "Reshape", "block.1.attention", "Add", "Tanh"]
    )
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#trail a")).to_have_text(["Whole model", "stem"])
    expect(titles).to_have_text(["Conv", "Relu", "Conv", "Identity", "Reshape", "Transpose"])
    page.keyboard.press("Enter")
    expect(page.locator("#operator h2")).to_have_text("Conv Conv_conv")
    page.keyboard.press("Escape")
    expect(page.locator("#operator h2")).to_have_count(0)
    page.keyboard.press("Escape")
    expect(box(page, "stem")).to_be_focused()

    width = box(page, "stem").bounding_box()["width"]
    page.keyboard.press("+")
    assert box(page, "stem").bounding_box()["width"] == pytest.approx(1.25 * width, rel=0.02)

    page.keyboard.press("/")
    page.keyboard.type("attention SOFTMAX")
    page.keyboard.press("Enter")
    for _ in range(2):
        expect(page.locator("#trail a")).to_have_text(["Whole model", "block.1.attention"])
        facts = page.locator("#operator dd")
        expect(facts).to_have_text(
            ["block.1.attention", "net.py:113", re.compile("MatMul.*Mul.*MatMul")]
        )
        expect(box(page, "MatMul_scores")).to_have_class(re.compile("fused"))
        page.reload()


def test_colours_show_magnitude_headroom_nan_and_time(page, ui, client, logs):
    visit(page, ui, model=logs)
    client.infer(logs, vector(1, 300))
    expect(figure(page, "Mul_wide")).to_have_text("90000")
    expect(figure(page, MARKUP)).to_have_text(f"{np.log(90300):.5g}")
    page.get_by_label("Colour by").select_option("headroom")
    expect(figure(page, "Mul_wide")).to_have_text(f"{65504 / 90000:.3g}×")
    expect(page.locator(".box.alarm .title")).to_have_text(["Mul", "Add"])
    page.get_by_label("Colour by").select_option("nan")
    settle(page)
    client.infer(logs, vector(-0.5, -0.25, 1))
    expect(page.locator(".box .figure")).to_have_text(["finite"] * 3 + ["2 NaN"] * 2)
    expect(box(page, MARKUP).locator(".flag")).to_have_text("nan")
    page.get_by_label("Colour by").select_option("time")
    settle(page)
    with client.subscribe(logs, profile=True) as stream:
        client.infer(logs, vector(1))
        (task,) = (task for task in stream.get(60).tasks if task.op_name == "Mul_wide")
    expect(figure(page, "Mul_wide")).to_have_text(duration_text(task.end - task.start))
    assert not page.locator("img").count()


def test_a_tensor_has_the_numbers_of_gectl_dump_and_the_values_of_onnx_runtime(
    page, ui, daemon, client, net
):
    first, second = image(2), {"image": image(2)["image"] * 3}
    wanted = every_value(transformer(), first)["chances"]
    visit(page, ui, model=net, op="Softmax_chances")
    with Watching(daemon, "dump", net, "--tensor", "chances", "--steps", "0") as dump:
        client.infer(net, first, request_id="first")
        dumped = re.findall(r"\w+=(\S+)", dump.text())
    assert len(dumped) == 6
    expect(statistics(page)).to_have_text(dumped)
    expect(page.locator("#tensor code")).to_have_text("float32[2, 2, 36, 36]")
    np.testing.assert_allclose(heat_map(page), wanted[0, 0], atol=1e-5)
    page.wait_for_selector("#histogram .barlayer")
    array = np.load(downloaded(page, "Download .npy"))
    np.testing.assert_allclose(array, wanted, atol=1e-5)
    counts = page.evaluate("document.getElementById('histogram').data[0].y")
    assert counts == np.histogram(array.astype(np.float64), 48)[0].tolist()

    page.get_by_label("head").select_option("1")
    wait_until(lambda: np.array_equal(heat_map(page), array[0, 1]))
    page.get_by_label("Slice").fill("-1, :, 3, 4:9")
    page.get_by_label("Slice").press("Enter")
    wait_until(lambda: np.array_equal(heat_map(page), array[1, :, 3, 4:9]))
    area = page.locator("#heat-map .nsewdrag").bounding_box()
    page.mouse.move(area["x"] + 0.3 * area["width"], area["y"] + 0.1 * area["height"])
    page.mouse.down()
    page.mouse.move(area["x"] + 0.7 * area["width"], area["y"] + 0.4 * area["height"], steps=2)
    page.mouse.up()
    expect(page.get_by_label("Slice")).to_have_value("1, 0:1, 3, 5:8")
    page.go_back()
    expect(page.get_by_label("Slice")).to_have_value("1, :, 3, 4:9")

    client.infer(net, second, request_id="second")
    expect(page.locator("#timeline")).to_contain_text("second")
    expect(statistics(page)).not_to_have_text(dumped)
    largest = [wanted.max(), every_value(transformer(), second)["chances"].max()]
    series = "document.getElementById('series').data[0].y.slice(-2)"
    wait_until(lambda: page.evaluate(series) == pytest.approx(largest, rel=1e-4))
    page.get_by_role("button", name="Earlier step").click()
    settle(page)
    client.infer(net, second, request_id="unseen")
    for _ in range(2):
        expect(page.locator("#timeline")).to_contain_text(re.compile("Paused.*first"))
        expect(statistics(page)).to_have_text(dumped)
        page.reload()
    page.get_by_role("button", name="Go live").click()
    expect(page.locator("#timeline")).to_contain_text(re.compile("Live.*second"))


def test_feature_maps_are_images_of_the_file_that_was_sent(page, ui, net, tmp_path):
    visit(page, ui, model=net, op="Relu_active")
    np.savez(tmp_path / "wrong.npz", picture=image()["image"])
    send_file(page, tmp_path / "wrong.npz")
    expect(page.locator("#answer")).to_contain_text("the model has no input 'picture'")
    (tmp_path / "in.JSON").write_text(json.dumps(image()["image"].tolist()), "utf-16")
    send_file(page, tmp_path / "in.JSON")
    expect(page.locator("#answer")).to_contain_text("y [1, 36, 16]")
    expect(page.locator("#tiles canvas")).to_have_count(16)
    wanted = every_value(transformer(), image())["active"][0, 5]
    pixels = "tile => [...tile.getContext('2d').getImageData(0, 0, 6, 6).data]"
    greens = page.locator("#tiles canvas").nth(5).evaluate(pixels)[1::4]
    assert np.corrcoef(greens, wanted.ravel())[0, 1] > 0.98
    page.locator("#tiles a").nth(5).click()
    np.testing.assert_allclose(heat_map(page), wanted, atol=1e-5)

    page.get_by_label("Kind of request").select_option("random")
    page.get_by_label("Shapes").fill("image=3x8x6x6")
    page.get_by_label("Shapes").press("Enter")
    expect(page.locator("#tensor code")).to_have_text("float32[3, 16, 6, 6]")
    page.get_by_label("Shapes").fill("image=3x8")
    page.get_by_label("Shapes").press("Enter")
    expect(page.locator("#answer")).to_contain_text("The shapes were image=3x8")


def test_attention_has_a_texts_tokens_on_its_axes(page, ui, client, tmp_path):
    client.load(write(tmp_path, sentence_files()), "sentences")
    visit(page, ui, model="sentences", op="weigh")
    send_text(page, "<b>a")
    ids = np.array([[START, *ids_of("<b>a"), END]])
    wanted = every_value(tiny_encoder(), {"input_ids": ids, "attention_mask": np.ones_like(ids)})
    np.testing.assert_allclose(heat_map(page), wanted["weights"][0], atol=1e-5)
    for axis in "xy":
        expect(page.locator(f"#heat-map .{axis}tick")).to_have_text(["<s>", *"<b>a", "</s>"])


def test_a_generated_token_leads_to_the_step_that_chose_it(page, ui, client, tmp_path):
    client.load(write(tmp_path, chat_files()), "chat")
    question = [{"role": "user", "content": "ab"}]
    answer = client.generate("chat", messages=question, max_tokens=12, temperature=0)
    assert len(answer.tokens) == 12
    logits = next(n for n in chat_files()["model.onnx"].graph.node if "logits" in n.output)
    visit(page, ui, model="chat")
    page.get_by_label("Tokens").fill("12")
    send_text(page, "ab")
    expect(page.locator("#timeline")).to_contain_text(f" at {answer.prompt_tokens + 10} ")
    expect(page.locator(".token[href]")).to_have_count(12)
    page.locator(".token").nth(4).click()
    expect(page.locator("#timeline")).to_contain_text(f" at {answer.prompt_tokens + 3} ")

    for search in (f"{logits.op_type} logits", "softmax"):
        page.get_by_label("Search").fill(search)
        page.get_by_label("Search").press("Enter")
        page.get_by_role("button", name="Send mine again").click()
        expect(page.get_by_role("link", name="Download .npy")).to_be_visible()
        if search != "softmax":
            chosen = np.load(downloaded(page, "Download .npy"))[0, -1].argmax()
            assert chosen == answer.tokens[4]
    keys = page.locator("#heat-map .xtick")
    expect(keys).to_have_count(answer.prompt_tokens + 4)
    # Until the worker has spelled them, they are ids.
    wait_until(lambda: "".join(keys.all_text_contents()).startswith("<s>user:ab</s>⏎<s>assistant:"))


def test_a_report_leads_to_its_operator_and_its_command_replays_it(
    page, ui, daemon, client, logs, tmp_path
):
    client.infer(logs, vector(3, -0.5), request_id="-order 7")
    visit(page, ui, model=logs, page="reports")
    page.get_by_role("link", name="-order 7").click()
    expect(box(page, MARKUP)).to_have_class(re.compile("picked"))
    expect(page.locator(".verdict")).to_contain_text(f"Log '{MARKUP}' made 1 NaN")
    cells = page.locator("#report tbody td")
    log = f"{np.log(12):.5g}"
    expect(cells).to_have_text(
        [
            *("request", "x", "-0.5", "3", "0", "0"),
            *("input 0", "moved", "-0.25", "12", "0", "0"),
            *("output 0", MARKUP, log, log, "1", "0"),
        ]
    )
    assert heat_map(page) == [[pytest.approx(np.log(12)), None]]
    expect(page.locator("#heat-map .heatmap-label text")).to_have_text(["2.485", "NaN"])
    page.set_viewport_size({"width": 640, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 640
    wait_until(lambda: page.evaluate("document.getElementById('heat-map').layout.width") > 560)
    page.locator("#report").get_by_role("link", name="moved").click()
    expect(page.locator("#tensor h3")).to_have_text("moved")
    assert np.load(downloaded(page, "Download .npy")).tolist() == [12, -0.25]

    keep, replay = (shlex.split(line)[1:] for line in page.locator("pre").inner_text().splitlines())
    replay[replay.index("MODEL")] = daemon.folder / "logs.onnx"
    with chdir(tmp_path):
        gectl(*keep, "--socket", daemon.socket)
        gectl(*replay, "-o", "out.npz")
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["y"], [-np.log(12), np.nan], rtol=1e-6)
    with zipfile.ZipFile(downloaded(page, "Download the report")) as archive:
        assert np.load(archive.open(replay[-1]))["x"].tolist() == [3, -0.5]


def test_a_watchs_hit_leads_to_its_operator(page, ui, daemon, client, logs):
    gectl(
        "watch",
        logs,
        "--op",
        "Add_moved",
        "--when",
        "max > 1e6",
        "--store",
        "--socket",
        daemon.socket,
    )
    visit(page, ui, model=logs, page="reports")
    client.infer(logs, vector(2000))
    page.get_by_role("link", name="Add Add_moved").click()
    expect(box(page, "Add_moved").locator(".flag")).to_have_text("watch")
    expect(statistics(page).nth(1)).to_have_text("4.002e+06")


def test_a_comparison_shows_as_its_html_does_and_along_the_graph(page, ui, daemon, net, tmp_path):
    np.savez(tmp_path / "in.npz", **image())
    printed = gectl(
        *("compare", daemon.folder / "net.onnx", save(modular(0.05), tmp_path / "nudged")),
        *("--inputs", tmp_path / "in.npz", "--html", tmp_path / "report.html", "--json"),
    ).out
    visit(page, ui, model=net, page="comparison")
    chooser = page.get_by_label("Comparison", exact=True)
    chooser.set_input_files(tmp_path / "report.html")
    expect(page.locator("#comparison-status")).to_contain_text("report.html is not what")
    (tmp_path / "saved.json").write_text(printed, "utf-8-sig")
    chooser.set_input_files(tmp_path / "saved.json")
    frame = page.frame_locator("iframe")
    expect(frame.locator("h1")).to_contain_text("First to diverge: MatMul 'MatMul_product'")
    expect(frame.locator("tbody tr")).to_have_count(19)
    framed = re.sub(r'<a href="\./[^>]*>(.*?)</a>', r"\1", frame.locator("body").inner_html())
    other = page.context.new_page()
    other.set_content((tmp_path / "report.html").read_text())
    assert framed == other.locator("body").inner_html()
    other.close()

    frame.get_by_role("link", name="product", exact=True).click()
    ours, theirs = (every_value(transformer(n), image())["product"] for n in (0, 0.05))
    expect(page.locator(".box.alarm")).to_have_attribute("data-name", "MatMul_product")
    error = float(figure(page, "MatMul_product").text_content())
    assert error == pytest.approx(relative_l2(ours, theirs), rel=0.01)
    expect(figure(page, "stem")).to_have_text("0.00e+00")
