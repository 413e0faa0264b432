import openai
import pytest

from tests.http.http_daemon import HttpDaemon
from tests.text.folders import chat_files, sentence_files, write


@pytest.fixture(scope="session")
def daemon():
    with HttpDaemon() as daemon:
        with daemon.client() as client:
            client.load(write(daemon.folder / "Tiny-0.1M-Chat", chat_files()), threads=1)
            client.load(write(daemon.folder / "sentences", sentence_files()), threads=1)
        yield daemon
        daemon.stop()
        assert "internal_error" not in daemon.log()


@pytest.fixture
def client(daemon):
    with daemon.client() as client:
        yield client


@pytest.fixture(scope="session")
def api(daemon):
    url = f"http://127.0.0.1:{daemon.port}/v1"
    with openai.OpenAI(base_url=url, api_key="any key will do", max_retries=0) as api:
        yield api
