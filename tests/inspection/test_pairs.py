from graphs.pairs.page import PAGE, render


def test_the_committed_page_is_current():
    assert render() == PAGE.read_text(encoding="utf-8"), "run `make docs`"
