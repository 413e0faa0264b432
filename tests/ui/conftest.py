import pytest

from tests.daemon.harness import Daemon
from tests.ui.browser import Ui, chromium, new_page


# While Playwright runs, its thread can start no other event loop. So nothing outlasts a file.
@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with new_page(browser) as page:
        yield page


@pytest.fixture(scope="module")
def daemon():
    with Daemon() as daemon:
        yield daemon


@pytest.fixture(scope="module")
def client(daemon):
    with daemon.client() as client:
        yield client


@pytest.fixture(scope="module")
def ui(daemon):
    with Ui(daemon) as ui:
        yield ui
