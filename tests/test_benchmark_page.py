"""docs/performance.md is made from the stored results."""

import pytest

from benchmarks.__main__ import NAMES, PAGE
from benchmarks.page import PART, rewritten
from benchmarks.report import Result, Table


def generated(gpu, cpu):
    results = [Result("rays", "GPU", "a card", [gpu]), Result("rays", "CPU", "two cores", [cpu])]
    return rewritten("<!-- rays -->\nstale\n<!-- end -->", results).splitlines()[1:-1]


def test_the_page_has_a_part_for_every_benchmark():
    parts = PART.findall(PAGE.read_text(encoding="utf-8"))
    assert set(NAMES) <= {name for _, names, _ in parts for name in names.split()}


def test_matching_rows_stand_side_by_side_and_share_what_is_equal():
    gpu = Table(
        "T", "Shared. Large.", ["Scene", "Size", "Rate", "OptiX"], [["a", 1, [2, 3], 4], ["b", 5, 6, 7]]
    )
    cpu = Table(
        "T", "Shared. Small.", ["Scene", "Size", "Rate", "Embree"], [["b", 5, 8, ""], ["a", 1, 9, ""]]
    )
    assert generated(gpu, cpu) == [
        "**T** (`rays`). Shared. GPU: Large. CPU: Small.",
        "",
        "| Scene | Size | GPU: Rate | GPU: OptiX | CPU: Rate |",
        "| --- | --- | --- | --- | --- |",
        "| b | 5 | 6 | 7 | 8 |",
        "| a | 1 | 2-3 | 4 | 9 |",
    ]


def test_different_rows_are_stacked_without_those_omitted():
    gpu = Table("T", "M.", ["Scene", "Rate", "Detail"], [["a", 1, 2], ["x", 0, 0]], omit=["Detail", "x"])
    cpu = Table("T", "M.", ["Scene", "Peer", "Rate"], [["b", 3, 4]])
    header, _, *rows = generated(gpu, cpu)[2:]
    assert header == "| Device | Scene | Rate | Peer |"
    assert rows == ["| GPU | a | 1 |  |", "| CPU | b | 4 | 3 |"]


def test_a_summary_gives_the_whole_range():
    rows, summary = [["a", 2], ["b", [0.5, 3]], ["c", ""], ["d", 9], ["e", 4]], {"Ratio": "Speed"}
    gpu = Table("T", "M.", ["Scene", "Ratio"], rows, summary=summary)
    cpu = Table("T", "M.", ["slots", "Ratio"], [[16, 1], [32, 2]], summary=summary)
    assert generated(gpu, cpu)[2:] == ["| Speed | 0.5 (b) to 9 (d) | 1 (16 slots); 2 (32 slots) | `rays` |"]


def test_a_summary_of_a_renamed_column_is_not_dropped_silently():
    table = Table("T", "M.", ["Scene", "Ratio"], [["a", 1]], summary={"Speed-up": "Speed"})
    with pytest.warns(UserWarning, match="Speed-up"):
        generated(table, table)
