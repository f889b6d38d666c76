import pytest

from audience_reg.study import lines


def line(given):
    return {"id": "007", "scores": {"a": -0.5}, "given": given}


@pytest.mark.parametrize(("given", "cell"), [("=a", "'=a"), (-1.5, "-1.5"), (["a", "é"], '"[""a"", ""é""]"')])
def test_a_missing_value_is_an_empty_cell(given, cell, tmp_path):
    lines.write_lines(map(line, [None, None, given, None]), tmp_path / "queue.CSV")
    expected = ["\ufeffid,given,score_a", "007,,-0.5", "007,,-0.5", f"007,{cell},-0.5", "007,,-0.5"]
    assert (tmp_path / "queue.CSV").read_text(encoding="utf-8").splitlines() == expected


def test_a_failure_leaves_the_earlier_file(tmp_path):
    file = tmp_path / "queue.csv"
    file.write_text("earlier")
    with pytest.raises(ZeroDivisionError):
        lines.write_lines((line(1 / number) for number in (1, 0)), file)
    assert [one.read_text() for one in tmp_path.iterdir()] == ["earlier"]
