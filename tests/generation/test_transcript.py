"""Streamed text against decoding all tokens at once, with both common kinds of tokenizer."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models

from gerund_daemon.worker.generation.transcript import Transcript

LETTERS = "ab é日😀"


def cut_anywhere(text, chance):
    """Byte-level tokens, which may end one character and begin the next."""
    content, pieces = text.encode(), []
    while content:
        size = chance.randint(1, 4)
        pieces.append(content[:size])
        content = content[size:]
    return range(len(pieces)), lambda ids: b"".join(pieces[i] for i in ids).decode(errors="replace")


def with_byte_fallback(text, _):
    """As SentencePiece: a text loses its first space, and a run of bytes is broken as a whole."""
    pieces = ["a", "b", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return tokenizer.encode("▁" + text.replace(" ", "▁")).ids, tokenizer.decode


def transcribe(decode, tokens, stops=(), before=()):
    transcript = Transcript(decode, before, stops)
    for token in tokens:
        if not transcript.has_stopped:
            transcript.add(token, None)
    transcript.end()
    return transcript


@pytest.mark.parametrize("tokenize", [cut_anywhere, with_byte_fallback])
def test_the_pieces_are_the_text_up_to_its_first_stop_string(tokenize):
    for seed in range(300):
        chance = random.Random(seed)
        text = "".join(chance.choices(LETTERS, k=40))
        stops = ["".join(chance.choices(LETTERS, k=chance.randint(1, 3)))] * (seed % 2)
        tokens, decode = tokenize(text, chance)
        transcript = transcribe(decode, tokens, stops)
        assert "".join(transcript.texts) == (text.split(*stops)[0] if stops else text)
        assert transcript.has_stopped == any(stop in text for stop in stops)
        assert transcript.has_stopped or transcript.tokens == list(tokens)


def test_a_completion_keeps_its_first_space():
    tokens, decode = with_byte_fallback("a日日 b", None)
    assert "".join(transcribe(decode, tokens[-2:], before=tokens[:-2]).texts) == " b"


def test_text_waits_only_while_it_may_be_a_stop_string():
    pieces = ["one E", "N", "d ", "E", "ND", "!"]
    transcript = transcribe(lambda ids: "".join(pieces[i] for i in ids), range(6), ["END", "!"])
    assert transcript.texts == ["one ", "", "ENd ", "", ""]
    assert transcript.tokens == [0, 1, 2]


def test_a_character_that_is_never_finished_is_shown_as_broken():
    transcript = transcribe(lambda ids: bytes(ids).decode(errors="replace"), "a日".encode()[:3])
    assert transcript.texts == ["a", "", "", "\ufffd"]
