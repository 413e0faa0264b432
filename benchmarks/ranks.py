"""One model on two single-core MPI ranks beside one."""

from collections.abc import Iterator
from functools import partial

from benchmarks.engines import alternate, median_seconds, served
from benchmarks.models import model_path, sample_inputs
from benchmarks.setting import Setting

CASES = (("minilm", 8, "batch"), ("minilm", 1, "weights"), ("resnet50", 1, "height"))


def two_ranks(setting: Setting) -> Iterator[str]:
    yield "| Work | Cut | One rank | Two ranks | Speed-up |"
    yield "|---|---|---|---|---|"
    for name, batch, cut in CASES:
        path, inputs = model_path(name), sample_inputs(name, batch)
        with (
            served(setting.daemon, path, "one", threads=1) as one,
            served(setting.daemon, path, "two", threads=1, device="cpu:0,cpu:1", cut=cut) as two,
        ):
            engines = {"one": one, "two": two}
            blocks = {key: partial(e.call, median_seconds, inputs) for key, e in engines.items()}
            alone, both = alternate(blocks, setting.rounds).values()
        times = f"{alone * 1e3:.1f} ms | {both * 1e3:.1f} ms"
        yield f"| {name}, batch {batch} | {cut} | {times} | {alone / both:.2f}× |"
