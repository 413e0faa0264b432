import pytest

from tests.daemon.harness import Daemon
from tests.debug.networks import save, transformer


@pytest.fixture(scope="session")
def dump_daemon():
    """Shared, since each worker takes a second to start. Tests give their models own names."""
    with Daemon(
        config="[limits]\nlossless_timeout = 4\nmax_subscribers = 8\nmax_arena_bytes = 80_000_000"
    ) as daemon:
        yield daemon


@pytest.fixture(scope="session")
def client(dump_daemon):
    with dump_daemon.client() as client:
        yield client


@pytest.fixture(scope="session")
def serve(client, dump_daemon):
    """Loads a model unless one has that name, and returns the name."""

    def serve(name, model, **options):
        if name not in [info.name for info in client.list()]:
            client.load(save(model, dump_daemon.folder / name), name, **options)
        return name

    return serve


@pytest.fixture
def net(serve):
    return serve("net", transformer())
