"""Every collective against numpy. Also a script, for ranks that `mpiexec` starts."""

import sys

import ml_dtypes
import numpy as np

import gerund

REDUCTIONS = {"sum": np.sum, "prod": np.prod, "min": np.min, "max": np.max}


def check_collectives(device, count, dtype):
    """Each rank takes its own row of `x`; an AllGather then shows what every rank got."""
    x = np.random.default_rng(count).integers(1, 4, (count, 12, 2)).astype(dtype)
    b = gerund.GraphBuilder()
    index = b.device_index()
    mine = b.op("Gather", b.input("x", dtype, x.shape), b.op("Squeeze", index, np.array([0])))
    last, wanted = count - 1, {}

    def expect(name, value, by_rank):
        row = b.op("Unsqueeze", value, np.array([0]))
        b.output(name, b.op("AllGather", row, rank_count=count))
        wanted[name] = np.stack(list(by_rank)).astype(dtype)

    def only_on(rank, array):
        return (array if r == rank else np.zeros_like(array) for r in range(count))

    for name, reduce in REDUCTIONS.items():
        total = reduce(x.astype(np.float64), axis=0)
        expect(f"all {name}", b.op("AllReduce", mine, reduction=name), [total] * count)
        expect(name, b.op("Reduce", mine, reduction=name, root=last), only_on(last, total))
        scattered = b.op("ReduceScatter", mine, reduction=name, rank_count=count)
        expect(f"scattered {name}", scattered, np.split(total, count))
    expect("broadcast", b.op("Broadcast", mine, root=last), [x[last]] * count)
    gathered = b.op("AllGather", mine, axis=1, rank_count=count)
    expect("gathered", gathered, [np.concatenate(x, axis=1)] * count)
    # Rank r gives r rows, so rank 0 gives none.
    some = b.op("Slice", mine, np.array([0]), index)
    uneven = b.op("AllGather", some, np.arange(count), rank_count=count)
    expect("uneven", uneven, [np.concatenate([x[r, :r] for r in range(count)])] * count)
    if count > 1:
        ring = [{"source": r, "destination": (r + 1) % count} for r in range(count)]
        for ends in ring:
            b.op("Send", mine, **ends)
        number = gerund.graph.dtypes.ONNX_NUMBERS[x.dtype]
        for ends in ring:
            received = b.op("Receive", np.array([12, 2]), element_type=number, **ends)
            expect(
                f"from {ends['source']}", received, only_on(ends["destination"], x[ends["source"]])
            )

    with gerund.Session(",".join(f"{device}:{rank}" for rank in range(count))) as session:
        session.add_graph(1, b.build())
        for _ in range(2):
            found = session.run_graph(1, {"x": x})
            for name, array in wanted.items():
                np.testing.assert_array_equal(found[name], array, name, strict=True)


TYPES = (np.float32, np.int64, ml_dtypes.bfloat16)

if __name__ == "__main__":
    from gerund.drivers.collectives.mpi import MpiTransport
    from gerund.drivers.collectives.transport import Call

    for dtype in TYPES:
        check_collectives("cpu", int(sys.argv[1]), dtype)
    # A model on one device never uses MPI, so the transport's own calls are checked here.
    transport = MpiTransport()
    for kind in ("AllReduce", "Reduce", "ReduceScatter", "Broadcast", "AllGather"):
        if transport.size == 1:
            source, target = np.arange(4.0), np.zeros(4)
            transport.collect(Call(kind, source, target, "sum", 0, [4]))
            np.testing.assert_array_equal(target, source)
    print(f"rank {transport.rank} agrees", flush=True)
