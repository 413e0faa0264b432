"""The page through swaps, unloads and restarts, and what it leaves behind."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.daemon.harness import Daemon, wait_until
from tests.debug.networks import logarithm, save, vector
from tests.runtime.support import parse
from tests.ui.browser import Ui, box, settle, visit


@pytest.fixture(scope="module")
def log(client, daemon):
    return client.load(save(logarithm(), daemon.folder / "log")).name


def test_it_follows_a_model_through_its_life_and_says_what_to_do(page):
    with Daemon() as daemon, daemon.client() as client, Ui(daemon) as ui:

        def shows_live(operator, number, text):
            expect(box(page, operator)).to_be_visible()
            settle(page)
            client.infer("m", vector(number))
            expect(box(page, operator).locator(".figure")).to_have_text(text)

        message, alerts = page.locator("#message"), page.locator("#alerts")
        visit(page, ui)
        expect(page.locator("#models")).to_contain_text("No model is loaded. gectl load")
        page.goto(ui.address(model="m", op="Log_logged"))
        expect(message).to_contain_text("No model is called m")
        client.load(save(logarithm(), daemon.folder / "log"), "m")
        shows_live("Log_logged", 1, "0")

        negation = parse("net (float[n] x) => (float[n] y) { y = Neg(x) }")
        client.load(save(negation, daemon.folder / "negation"), "m")
        expect(alerts).to_contain_text("m was swapped")
        expect(page.locator("#legend")).to_contain_text("This model has no Log_logged")
        shows_live("Neg_y", 2, "2")

        daemon.kill()
        expect(message).to_contain_text("This page goes on when the daemon answers")
        daemon.start()
        expect(alerts).to_contain_text("The daemon restarted")
        shows_live("Neg_y", 3, "3")

        constant = parse("net () => (float y) { y = Constant<value = float {1}>() }")
        client.load(save(constant, daemon.folder / "constant"), "m", device="emulator")
        page.goto(ui.address(model="m"))
        expect(page.locator("#legend")).to_contain_text("its outputs are constants")

        client.unload("m", keep_stored=True)
        expect(alerts).to_contain_text("m was unloaded")
        expect(message).to_contain_text("gectl load --stored m")
        ui.stop()
        expect(message).to_contain_text("start it again")


def test_a_tensor_that_is_larger_than_the_pages_queue_is_shown(page, ui, client, log):
    visit(page, ui, model=log, op="x", colour="none")
    client.infer(log, {"x": np.full(9_000_000, 4, np.float32)})
    expect(page.locator("#tensor code")).to_have_text("float32[9000000]")
    expect(page.get_by_role("link", name="Download .npy")).to_be_visible()


def test_it_subscribes_to_what_is_on_the_screen_and_closing_ends_that(page, ui, client, log):
    def subscriptions():
        """Each has a connection, beside this client's and the one for the page's questions."""
        return client.status()["connections"] - 2

    for view, count in [
        ({}, 1),
        ({"op": "Log_logged"}, 2),
        ({"op": "Log_logged", "colour": "none"}, 1),
        ({"op": "Log_logged", "step": "1"}, 0),
        ({"page": "reports"}, 0),
        ({"op": "Sqrt_y"}, 2),
    ]:
        visit(page, ui, model=log, **view)
        wait_until(lambda count=count: subscriptions() == count)
    for is_hidden, count in [("true", 0), ("false", 2)]:
        page.evaluate(f"""
            Object.defineProperty(document, "hidden", {{value: {is_hidden}, configurable: true}});
            document.dispatchEvent(new Event("visibilitychange"))""")
        wait_until(lambda count=count: subscriptions() == count)
    page.close()
    wait_until(lambda: subscriptions() == 0)
