import pytest

from tests.generation.support import load, tiny_decoder
from tests.http.http_daemon import HttpDaemon


@pytest.fixture(scope="session")
def models():
    return {
        "grouped": tiny_decoder("grouped"),
        "concat": tiny_decoder("concat"),
        "turns": tiny_decoder("concat", position_ids=False),
    }


@pytest.fixture(scope="session")
def daemon(models):
    with HttpDaemon(admin=False) as daemon:
        for name, model in models.items():
            load(daemon, model, name)
        yield daemon
        daemon.stop()
        assert "internal_error" not in daemon.log()


@pytest.fixture
def client(daemon):
    with daemon.client() as client:
        yield client
