import pytest

from tests.cuda.networks import encoder, images, resnet, tokens
from tests.cuda.support import assert_like

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_small_encoder(dtype):
    graph = encoder(dtype, layers=2, width=48, heads=2, vocabulary=50)
    assert_like("emulator", graph, tokens(1, 5, 50), tokens(3, 37, 50), tokens(1, 5, 50))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_small_resnet(dtype):
    graph = resnet(dtype, blocks=(2, 1), width=4, classes=10)
    assert_like("emulator", graph, images(dtype, 1, 19), images(dtype, 2, 32))


@pytest.mark.models
@pytest.mark.parametrize("batch", [1, 32], ids="batch{}".format)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
class TestAtFullSize:
    def test_minilm(self, dtype, batch):
        assert_like("cpu", encoder(dtype), tokens(batch, 128))

    def test_resnet50(self, dtype, batch):
        assert_like("cpu", resnet(dtype), images(dtype, batch))
