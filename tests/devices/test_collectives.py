import sys

import numpy as np
import pytest

import gerund
from gerund.drivers.collectives.group import Group
from gerund.drivers.collectives.task import Collective
from gerund.drivers.collectives.threads import ThreadTransport, connect_threads
from gerund.errors import GerundError
from gerund.graph import Node, Value
from gerund.plan.tasks import CollectiveTask
from tests.devices.collective_cases import TYPES, check_collectives
from tests.devices.launching import mpiexec

PAIR = "emulator:0,emulator:1"


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_in_process(count):
    for dtype in TYPES:
        check_collectives("emulator", count, dtype)


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_over_mpi(count):
    printed = mpiexec(count, sys.executable, "-m", "tests.devices.collective_cases", count)
    assert printed.count("agrees") == count


def init(op_type="AllReduce", dtype=np.float32, stream=0, loaded=True, **attrs):
    x, y = (Value(name, np.dtype(dtype), (4,)) for name in "xy")
    task = CollectiveTask("c", stream, Node(op_type, "c", [x], [y], attrs), (), ())
    return Collective(task, Group(connect_threads(2)[0]) if loaded else None, stream_count=4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loaded": False}, "no loaded model"),
        ({"op_type": "Relu"}, "no such collective"),
        ({"stream": 4}, "stream 4 is outside"),
        ({"reduction": "sum", "dtype": bool}, "cannot reduce bool"),
        ({}, "no reduction"),
        ({"reduction": "mean"}, "'mean' is no reduction"),
        ({"op_type": "Broadcast"}, "no root"),
        ({"op_type": "Reduce", "reduction": "sum"}, "no root"),
        ({"op_type": "Broadcast", "root": 2}, "root 2 is outside the 2 ranks"),
        ({"op_type": "AllGather", "rank_count": 0}, "rank_count is 0"),
        ({"op_type": "Send", "source": 0}, "no destination"),
        ({"op_type": "Receive", "source": 1, "destination": 1}, "same rank"),
        ({"reduction": "sum", "secondary_streams": -1}, "-1 secondary streams"),
    ],
)
def test_init_refuses(settings, message):
    with pytest.raises(GerundError, match=message):
        init(**settings)


def test_secondary_streams_are_pooled_per_main_stream():
    group = Group(connect_threads(1)[0])
    asked = [(0, 2), (0, 1), (1, 1), (0, 3)]
    given = [group.secondary_streams(main, count, first_free=4) for main, count in asked]
    assert given == [[4, 5], [4], [6], [4, 5, 7]]


def test_the_transport_gets_the_private_def_unchanged(monkeypatch):
    calls, collect = [], ThreadTransport.collect

    def spy(transport, call):
        calls.append(call)
        collect(transport, call)

    monkeypatch.setattr(ThreadTransport, "collect", spy)
    b = gerund.GraphBuilder()
    settings = {"private_def": b"\0\xffhint", "secondary_streams": 2}
    b.output("y", b.op("Reduce", b.input("x", np.int32, [3]), reduction="max", root=0, **settings))
    with gerund.Session(PAIR) as session:
        session.add_graph(1, b.build())
        session.run_graph(1, {"x": np.int32([1, 2, 3])})
    assert [(c.kind, c.root, c.source.size, c.source.dtype) for c in calls] == [
        ("Reduce", 0, 3, np.int32)
    ] * 2
    assert {(c.private_def, len(c.secondary_streams)) for c in calls} == {(b"\0\xffhint", 2)}


def branch(op_type, name, **attrs):
    b = gerund.GraphBuilder()
    b.output("y", b.op(op_type, b.input("x", np.float32, [2]), name=name, **attrs))
    return b.build()


def failure_of(b):
    with gerund.Session(PAIR) as session:
        session.add_graph(1, b.build())
        messages = set()
        # Twice, since a failed run must leave the ranks in step.
        for _ in range(2):
            with pytest.raises(GerundError) as caught:
                session.run_graph(1, {"x": np.float32([1, 2])})
            messages.add(caught.value.message)
    (message,) = messages
    return message


@pytest.mark.parametrize(
    ("other", "state"),
    [
        (branch("Broadcast", "spread", root=0), "waits in Broadcast 'spread' (float32[2])"),
        (branch("Neg", "alone"), "is done"),
    ],
)
def test_mismatched_collectives_are_a_deadlock_by_name(other, state):
    b = gerund.GraphBuilder()
    first = b.op("Equal", b.device_index(), np.array([0]))
    branches = {"then_branch": branch("AllReduce", "total", reduction="sum"), "else_branch": other}
    b.output("y", b.op("If", first, b.input("x", np.float32, [2]), captures=1, **branches))
    assert (
        failure_of(b) == f"deadlock: rank 0 waits in AllReduce 'total' (float32[2]); rank 1 {state}"
    )


def test_ranks_that_both_receive_first_are_a_deadlock():
    b = gerund.GraphBuilder()
    shape = b.op("Shape", b.input("x", np.float32, [2]))
    for rank in (0, 1):
        ends = {"source": 1 - rank, "destination": rank}
        b.output(f"y{rank}", b.op("Receive", shape, name=f"to {rank}", element_type=1, **ends))
    assert failure_of(b) == (
        "deadlock: rank 0 waits in Receive 'to 0' from rank 1; "
        "rank 1 waits in Receive 'to 1' from rank 0"
    )
