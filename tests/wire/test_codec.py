import os
import socket
import struct
import tracemalloc

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gerund.errors import GerundError
from gerund.wire.codec import Decoder, Encoder
from gerund.wire.link import Link, OpenFile

values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)
frames = st.tuples(st.dictionaries(st.text(), values, max_size=3), st.binary(max_size=200))


def bytes_of(header, payload=b""):
    return Encoder().encode(header, len(payload)) + payload


def refuse_over_100(size):
    if size > 100:
        raise GerundError("resource_exhausted", "too large")


def decode(decoder, stream, step):
    pieces = (stream[start : start + step] for start in range(0, len(stream), step))
    return [frame for piece in pieces for frame in decoder.feed(piece)]


def test_the_layout_is_two_lengths_a_map_and_the_payload():
    assert bytes_of({"id": 1}, b"xyz") == b"\5\0\0\0\3\0\0\0\0\0\0\0\x81\xa2id\x01xyz"


def test_a_long_header_is_not_copied_at_each_read():
    header, decoder = {"prompt": "a" * (1 << 20)}, Decoder()
    most = bytes_of(header)[:-1]
    tracemalloc.start()
    try:
        decode(decoder, most, 4096)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * len(most)
    assert [frame.header for frame in decoder.feed(b"a")] == [header]


@given(st.lists(frames, max_size=4), st.integers(1, 300))
def test_frames_survive_any_split_and_a_refused_one_spares_the_rest(sent, step):
    decoder = Decoder(admit=refuse_over_100)
    got = decode(decoder, b"".join(bytes_of(*frame) for frame in sent), step)
    assert [(f.header, None if f.refusal else bytes(f.payload)) for f in got] == [
        (header, payload if len(payload) <= 100 else None) for header, payload in sent
    ]
    assert not decoder.mid_frame and decoder.held_bytes == 0


@given(st.binary(max_size=40), st.integers(0, 2**64 - 1))
def test_any_header_gives_a_frame_or_a_typed_error(header, payload_size):
    decoder = Decoder(64, 4, refuse_over_100)
    try:
        got = decoder.feed(struct.pack("<IQ", len(header), payload_size) + header)
    except GerundError as error:
        assert error.code == "protocol_error"
    else:
        assert all(type(frame.header) is dict for frame in got)
        assert decoder.held_bytes <= 100


@given(frames, st.lists(st.tuples(st.integers(0), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_corrupted_frame_gives_only_typed_errors_in_bounded_memory(frame, changes):
    stream = bytearray(bytes_of(*frame))
    for position, byte in changes:
        stream[position % len(stream)] = byte
    decoder = Decoder(4096, 4, refuse_over_100)
    try:
        decode(decoder, bytes(stream), 7)
    except GerundError as error:
        assert error.code == "protocol_error"
    assert decoder.held_bytes <= len(stream) + 100


@pytest.mark.parametrize(
    "header",
    [b"\x81\xa1a" + b"\x91" * 5000 + b"\0", b"\xdd\xff\xff\xff\xff", msgpack.packb({1: 2})],
    ids=["deep", "four billion items", "integer key"],
)
def test_hostile_msgpack_is_a_protocol_error(header):
    with pytest.raises(GerundError, match="not valid msgpack"):
        Decoder().feed(struct.pack("<IQ", len(header), 0) + header)


def test_gathered_frames_wait_for_the_next_and_keep_their_order():
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(False)
    sender, receiver = map(Link, ends)
    sender.gather({"n": 0}, [changing := bytearray(b"first")])
    changing[:] = b"later"
    assert receiver.receive() == []
    sender.send({"n": 1}, files=[OpenFile(os.dup(ends[0].fileno()))])
    for n in range(2, 100):
        sender.gather({"n": n}, [bytes([n]) * 9001])
    got = [frame for _ in range(3) for frame in receiver.receive()]
    assert len(got) > 2, "a read's worth leaves by itself"
    sender.send_gathered()
    while len(got) < 100:
        sender.flush()
        got += receiver.receive()
    assert [(f.header["n"], bytes(f.payload), len(f.files)) for f in got] == [
        (0, b"first", 0),
        (1, b"", 1),
        *((n, bytes([n]) * 9001, 0) for n in range(2, 100)),
    ]
    sender.close()
    receiver.close()


def test_a_link_carries_more_than_the_socket_holds():
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(False)
    sender, receiver = map(Link, ends)
    pieces = [bytes([n % 256]) * 9001 for n in range(1500)] + [b""]
    sender.send({"n": 1}, pieces)
    sender.send({"n": 2})
    got = []
    while len(got) < 2:
        sender.flush()
        got += receiver.receive()
    assert [(f.header["n"], bytes(f.payload)) for f in got] == [(1, b"".join(pieces)), (2, b"")]
    assert (sender.unsent_bytes, len(sender.unsent)) == (0, 0)
    sender.close()
    with pytest.raises(ConnectionError):
        receiver.receive()
    receiver.close()
