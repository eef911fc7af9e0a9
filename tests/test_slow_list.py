from pathlib import Path

TESTS = Path(__file__).parent


def test_each_line_of_the_list_names_a_test():
    lines = (TESTS / "slow.txt").read_text(encoding="utf-8").splitlines()
    for line in (line for line in lines if line and not line.startswith("#")):
        file, name = line.partition("[")[0].split("::")
        assert f"def {name}(" in (TESTS / file).read_text(encoding="utf-8"), line
