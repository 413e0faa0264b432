import numpy as np

from tests.daemon.harness import wait_until
from tests.daemon.support import fails, info_of, process_state, x_of

CONFIG = "[limits]\nmax_kept_bytes = 1_000_000"
MODELS = {"history": {}}
KEEP = {"present": "past"}


def begin(client, size=0, **arguments):
    inputs = x_of(1) | {"past": np.ones(size, np.float32)}
    return client.infer("history", inputs, keep=KEEP, **arguments)


def kept_bytes(client):
    return client.inspect("history")["kept_bytes"]


def test_two_sequences_run_side_by_side_and_their_caches_never_travel(client):
    short, long = begin(client), begin(client, 50_000)
    for step in range(2, 6):
        short = client.infer("history", x_of(step), keep=KEEP, kept=short.kept)
        long = client.infer("history", x_of(1), keep=KEEP, kept=long.kept)
    assert (short, long) == ({"total": 15}, {"total": 50_005})
    last = client.infer("history", x_of(6), kept=short.kept)
    assert (last["present"].tolist(), last.kept) == ([1, 2, 3, 4, 5, 6], None)


def test_changing_a_returned_output_leaves_the_kept_one_alone(client):
    for _ in range(2):
        first = begin(client, 50_000, outputs=["present"])
    first["present"][:] = 0
    assert client.infer("history", x_of(0), kept=first.kept)["total"] == 50_001


def test_a_token_serves_one_successful_call_of_its_own_connection(daemon, client):
    token = begin(client).kept
    with daemon.client() as other, fails("not_found", "start the sequence again"):
        other.infer("history", x_of(1), kept=token)
    with fails("invalid_argument"):
        client.infer("history", x_of(1, 2), kept=token)
    assert client.infer("history", x_of(1), kept=token)["total"] == 2
    with fails("not_found"):
        client.infer("history", x_of(1), kept=token)


def test_release_and_disconnect_free_the_values(daemon, client):
    with daemon.client() as other:
        begin(other, 1000)
        assert kept_bytes(client) > 4000
    wait_until(lambda: kept_bytes(client) == 0)
    client.release("history", begin(client).kept)
    assert kept_bytes(client) == 0


def test_kept_values_are_bounded_and_their_names_checked(client):
    with fails("resource_exhausted", "max_kept_bytes"):
        begin(client, 300_000)
    with fails("invalid_argument", "no input 'future'"):
        client.infer("history", x_of(1), keep={"present": "future"})


def test_a_sequence_outlives_a_swap_and_then_the_old_worker_goes(client, gem):
    old, step = info_of(client, "history").worker_pid, begin(client)
    client.load(gem("history"), device="emulator")
    for total in (2, 3):
        step = client.infer("history", x_of(1), keep=KEEP, kept=step.kept)
        assert step["total"] == total
    assert process_state(old)
    client.release("history", step.kept)
    wait_until(lambda: process_state(old) is None)
