from contextlib import contextmanager

import pytest

from tests.daemon.harness import Daemon


@pytest.fixture(scope="module")
def served():
    """`with served(path) as infer:` runs a model on a real daemon's `cpu`, with no alarm."""
    with Daemon() as daemon, daemon.client() as client:

        @contextmanager
        def serve(path):
            name = client.load(path, path.stem).name

            def infer(inputs):
                result = client.infer(name, inputs)
                assert not result.tripped
                return dict(result)

            try:
                yield infer
            finally:
                client.unload(name)

        yield serve
