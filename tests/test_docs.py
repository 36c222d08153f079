"""The manual's Python runs: a page's blocks in order, in one namespace, in an empty folder."""

import re
from pathlib import Path

import pytest

import treeletcl as tcl

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(name):
    return re.findall(
        r"^```python\n(.*?)^```", PAGES[name].read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


@pytest.mark.parametrize("name", list(filter(blocks, PAGES)))
def test_the_code_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for index, block in enumerate(blocks(name)):
        exec(compile(block, f"{name}, block {index + 1}", "exec"), namespace)


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    targets = re.findall(r"\]\((?!http)([^)#]+)", PAGES[name].read_text(encoding="utf-8"))
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []


def test_the_reference_has_every_public_name():
    text = PAGES["interface.md"].read_text(encoding="utf-8")
    assert [name for name in tcl.__all__ if not re.search(rf"`{name}\b", text)] == []
