"""Makes docs/ui.png, of MiniLM from the Hugging Face Hub: `make screenshot`."""

from pathlib import Path

from playwright.sync_api import expect

from tests.daemon.harness import Daemon
from tests.ui.browser import Ui, chromium, heat_map, new_page, send_text, visit

PICTURE = Path(__file__).parents[2] / "docs" / "ui.png"
SOFTMAX = "/encoder/layer.0/attention/self/Softmax"
TRAFFIC = ("Good morning", "Where is the station?", "It rained all week", "Two teas, please")


def main():
    with (
        Daemon() as daemon,
        daemon.client() as client,
        Ui(daemon) as ui,
        chromium() as browser,
        new_page(browser) as page,
    ):
        name = client.load("hf:Xenova/all-MiniLM-L6-v2").name
        visit(page, ui, model=name, op=SOFTMAX, slice="0, 4, :, :")
        for text in TRAFFIC:
            client.embed(name, text)
        send_text(page, "The cat sat on the mat because it was tired")
        expect(page.locator("#heat-map .ytick")).to_contain_text(["tired"])
        expect(page.locator(".figures")).not_to_contain_text("latency -")
        heat_map(page)
        page.screenshot(path=PICTURE)


if __name__ == "__main__":
    main()
