import pytest

from gerund.graph import NotStatic, Symbol

A, B = Symbol.named("a"), Symbol.named("b")


def test_equal_polynomials_are_equal():
    assert (A + B) * 2 - B == B + 2 * A
    assert A * B * 384 // (A * 32) == 12 * B
    assert (A + 1) * (A + B) // (A + B) == A + 1
    assert A - A == 0
    assert (A + 1) // 2 == (1 + A) // 2


def test_nothing_unproven_is_equal():
    assert A != B
    assert A // 2 * 2 != A
    assert Symbol.unknown() != Symbol.unknown()


@pytest.mark.parametrize("question", [int, bool, lambda a: a < 1, lambda a: max(a, 1)])
def test_questions_without_an_answer_raise(question):
    with pytest.raises(NotStatic):
        question(A)
