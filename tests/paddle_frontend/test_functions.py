"""The sweep of Paddle's public functions."""

import pytest

from graphs.paddle import support
from graphs.paddle.functions import record_functions

pytestmark = pytest.mark.slow

PARTS = 8


@pytest.mark.parametrize("part", range(PARTS))
def test_each_function_matches_paddle_as_the_page_says(part):
    sections = support.PAGE.read_text(encoding="utf-8").split("\n## ")
    sections = dict(section.split("\n", 1) for section in sections)
    wrong = []
    for folder in sorted(record_functions()[0].glob("*/"))[part::PARTS]:
        try:
            result = support.outcome(folder)
            section = result if isinstance(result, str) else "Refused"
            assert f"`{support.short(folder.name)}`" in sections[section], f"it is now {result}"
        except Exception as error:
            wrong.append(f"{folder.name}: {error}")
    assert not wrong, "\n".join(wrong)


def test_nineteen_in_twenty_compile():
    refused = support.PAGE.read_text(encoding="utf-8").split("## Refused")[1].split("\n## ")[0]
    assert refused.count("\n| `") <= 0.05 * len(list(record_functions()[0].glob("*/")))
