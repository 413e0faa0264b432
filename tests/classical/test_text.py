import sys
from itertools import product

import numpy as np
import pytest

from gerund.compiler import compile_model
from tests.classical.peer import assert_like_the_peer, run, strings
from tests.compiler.support import refusal
from tests.ops.single_nodes import call, calls

TEXTS = strings(" The  café, the\tCAFÉ! ", "", "a", "ab abc,,bcd\n", "naïve 12 ٣ İΣ", "  ")


def tokenizer(x, mark=0, mincharnum=1, **attrs):
    fixed = {"domain": "com.microsoft", "pad_value": "#"}
    return call("Tokenizer", 1, x, mark=mark, mincharnum=mincharnum, **fixed, **attrs)


def _strings():
    words = strings("The", "café", "STRASSE", "Straße", "ΟΔΟΣ", "a")
    over = {
        "case_change_action": ["NONE", "LOWER", "UPPER"],
        "is_case_sensitive": [0, 1],
        "stopwords": [None, ["the", "CAFÉ", "a"]],
        "locale": ["C", "C.UTF-8"],
    }
    yield from calls("StringNormalizer", 10, words, over=over)
    yield call("StringNormalizer", 10, strings(["a", "A"]), stopwords=["a"], locale="C")
    # Python's `re` would match Unicode letters and digits by \w and \d, and has no \pL.
    patterns = [r"\w+", r".*\d.*", r"(?s).*\pL\s*", r"(?i).*café.*", "", r"[[:alpha:] ]*$"]
    yield from calls("RegexFullMatch", 20, TEXTS.reshape(2, 3), over={"pattern": patterns})
    over = {"delimiter": [None, "", ",", " ", "ab"], "maxsplit": [None, 0, 1, 2]}
    yield from calls("StringSplit", 20, TEXTS.reshape(3, 2), outputs=2, over=over)
    yield call("StringConcat", 20, TEXTS.reshape(3, 2), strings("é", ""))
    yield call("StringConcat", 20, np.array("a", object), np.array("b", object))


def _hashes():
    over = {"positive": [None, 0], "seed": [None, -7]}
    for x in (TEXTS.reshape(2, 3), np.int32([0, -1]), np.uint64([2**63]), np.float32([0.5])):
        yield from calls("MurmurHash3", 1, x, domain="com.microsoft", over=over)


def _tokenizers():
    for mark, shortest in product((0, 1), (1, 3)):
        for expression in (r"\w+", r"\b\w\w+\b", r"a|ab|bcd|x*", r"^.|\pL+$", r"[^ ]+"):
            yield tokenizer(TEXTS, mark, shortest, tokenexp=expression)
        for separators in ([" "], [",", r"\s+", "é"], ["a|ab"], [",*"], ["$"]):
            yield tokenizer(TEXTS.reshape(2, 3), mark, shortest, separators=separators)
    yield tokenizer(TEXTS, 1, tokenexp=".")
    yield tokenizer(TEXTS, separators=[""])
    yield tokenizer(strings("", " "), 1, tokenexp="x")


def _counters():
    rows = np.random.default_rng(0).integers(4, size=(3, 30))
    pool = [1, 3, 0, 1, 2, 2, 3, 1, 1, 2, 3, 0, 0, 0]
    common = {
        "ngram_counts": [0, 2, 8],
        "ngram_indexes": [7, 0, 3, 2, 5, 1, 4],
        "weights": [0.5, 1.5, 2, 3, 4, 5, 6],
    }
    lengths = [(1, 1), (1, 3), (2, 2), (2, 3)]
    for mode, skipped, (least, most) in product(("TF", "IDF", "TFIDF"), (0, 40), lengths):
        attrs = common | {"mode": mode, "max_skip_count": skipped}
        attrs |= {"min_gram_length": least, "max_gram_length": most}
        yield call("TfIdfVectorizer", 9, rows, pool_int64s=pool, **attrs)
    words = rows.astype(str).astype(object)
    for x in (words, words[0], words[:, :0], words[:, :1]):
        yield call("TfIdfVectorizer", 9, x, pool_strings=list(map(str, pool)), **attrs)
    attrs["weights"] = None
    yield call("TfIdfVectorizer", 9, rows.astype(np.int32), pool_int64s=pool, **attrs)


@pytest.mark.parametrize("single", [*_strings(), *_hashes(), *_tokenizers(), *_counters()], ids=str)
def test_gives_what_onnxruntime_gives(single):
    assert_like_the_peer(single)


@pytest.mark.parametrize("action", ["LOWER", "UPPER"])
def test_every_cased_letter_changes_as_in_the_c_library(action):
    letters = [c for c in map(chr, range(sys.maxunicode)) if c.upper() != c or c.lower() != c]
    attrs = {"case_change_action": action, "locale": "C.UTF-8"}
    assert_like_the_peer(call("StringNormalizer", 10, strings(*letters), **attrs))


def test_a_locale_need_not_be_installed():
    for locale, lower in ((None, "ié"), ("tr_TR.UTF-8", "\u0131é")):
        single = call(
            "StringNormalizer", 10, strings("IÉ"), case_change_action="LOWER", locale=locale
        )
        assert run(single)[0].tolist() == [lower]


def test_an_expression_that_would_backtrack_for_ever_ends():
    x = strings("a" * 100_000 + "!")
    assert run(call("RegexFullMatch", 20, x, pattern="(a+)+b"))[0].tolist() == [False]
    assert run(tokenizer(x, tokenexp="(a|aa)+b|!"))[0].tolist() == [["!"]]


@pytest.mark.parametrize(
    ("single", "message"),
    [
        (call("RegexFullMatch", 20, TEXTS, pattern=r"(a)\1"), r"invalid escape sequence: \1"),
        (tokenizer(TEXTS, tokenexp="a(?=b)"), "RE2 refuses the expression 'a(?=b)'"),
        (tokenizer(TEXTS, separators=["(a{999}){999}"]), "RE2 refuses"),
        (tokenizer(TEXTS), "needs separators or a tokenexp"),
        (tokenizer(TEXTS, mincharnum=0, tokenexp="a"), "mincharnum cannot be 0"),
        (tokenizer(np.zeros(2), tokenexp="a"), "cannot be float64"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_a_malformed_operator_is_refused_at_load(single, message):
    assert message in refusal(compile_model, single.model())
