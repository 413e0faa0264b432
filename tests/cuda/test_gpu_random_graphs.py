"""The compiler's random graphs, whose fusions meet the kernels in combinations."""

import pytest

from tests.compiler.patterns import PATTERNS
from tests.compiler.test_random_graphs import assert_optimising_changes_nothing, sketch

pytestmark = [pytest.mark.gpu, pytest.mark.models]


@pytest.mark.parametrize("pattern", PATTERNS, ids=lambda pattern: pattern.__name__)
def test_random_graphs_match_the_emulator(pattern):
    for graph in filter(None, (sketch(pattern, seed) for seed in range(8))):
        assert_optimising_changes_nothing(graph, "cuda")
