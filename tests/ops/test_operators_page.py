from tests.ops.operators_page import PAGE, render


def test_the_page_is_current():
    assert PAGE.read_text("utf-8") == render(), "run: python -m tests.ops.operators_page"
