import numpy as np
import pytest

from stro.optim import read_sdpa, sdp

# Maximise 2·X12 + 3·d2 subject to trace X = 2 and d1 + d2 = 1, so X is all ones and d = (0, 1).
CLEAN = """2
2
2 -2
2 1
0 1 1 2 1
0 2 2 2 3
1 1 1 1 1
1 1 2 2 1
2 2 1 1 1
2 2 2 2 1
"""
ENTRIES = CLEAN.split("\n", 4)[4]


def read(tmp_path, text):
    (tmp_path / "problem.dat-s").write_bytes(text.encode())
    return read_sdpa(tmp_path / "problem.dat-s")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(" ", "\t").replace("\n", " \n\n"),
        '"a title\n* a comment\n2 = mDIM\n2 = nBLOCK\n(2, -2) = bLOCKsTRUCT\n{+2.0,\n1e0}\n' + ENTRIES,
        CLEAN.replace("0 1 1 2 1", "0 1 2 1 1 * the lower triangle"),
        CLEAN + "0 1 2 1 1",
    ],
)
def test_every_spelling_gives_the_same_problem(tmp_path, text):
    result = sdp(*read(tmp_path, text))
    assert result.objective == pytest.approx(-5, rel=1e-5)
    np.testing.assert_allclose(result.x[0], np.ones((2, 2)), atol=1e-4)
    np.testing.assert_allclose(result.x[1], [0, 1], atol=1e-4)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "ends before the number of constraints"),
        ("hello", "line 1: expected the number of constraints"),
        ("0\n1\n", "at least one"),
        ("2\n2\n2 0\n", "size 0"),
        ("2\n2\n2 -2\n2 1\n", "ends before the first matrix entry"),
        ("2\n2\n2 -2\n2\n" + ENTRIES, "line 5: expected the right-hand side"),
        ("2\n2\n2 -2\n2 1e999\n" + ENTRIES, "line 4: expected the right-hand side"),
        (CLEAN + "1 1 1 2", "line 11: expected 'matrix block row column value'"),
        (CLEAN + "1 1 1 2 0,5", "line 11: expected 'matrix block row column value'"),
        (CLEAN + "1 1 1 2 nan", "line 11: the value is nan"),
        (CLEAN + "3 1 1 1 1", "line 11: matrix 3"),
        (CLEAN + "1 3 1 1 1", "line 11: block 3"),
        (CLEAN + "1 1 0 1 1", r"line 11: entry \(0, 1\) is outside"),
        (CLEAN + "1 2 1 2 1", "line 11: .* off the diagonal"),
        (CLEAN + "1 1 1 1 7", "line 11: an earlier line"),
    ],
)
def test_a_malformed_file_is_refused_with_the_cause(tmp_path, text, cause):
    with pytest.raises(ValueError, match=f"problem.dat-s.*{cause}"):
        read(tmp_path, text)
