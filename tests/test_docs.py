"""The manual's Python runs: a page's blocks in order, in one namespace, in an empty folder."""

import inspect
import re
from pathlib import Path

import pytest

import treeletcl as tcl

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]}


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
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)", PAGES[name].read_text(encoding="utf-8")
    ):
        path = PAGES[name].parent / (target or name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
                target
            )


def test_the_reference_has_every_public_name():
    text = PAGES["interface.md"].read_text(encoding="utf-8")
    assert [name for name in tcl.__all__ if not re.search(rf"`{name}\b", text)] == []


def positional_names(function):
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind < each.VAR_POSITIONAL and each.name != "self"]


def test_signatures_in_the_manual_have_the_real_order():
    """A call that is copied from a table must put each positional argument where the function takes it."""
    owners = [tcl, *filter(inspect.isclass, (getattr(tcl, name) for name in tcl.__all__))]
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES.values())
    checked = 0
    for name, listed in re.findall(r"`(?:\w+\.)*(\w+)\((\w[^`()*]*)[^`()]*\)`", text):
        names = [word.partition("=")[0].strip() for word in listed.strip(", ").split(",")]
        functions = filter(callable, (getattr(owner, name, None) for owner in owners))
        orders = [order for order in map(positional_names, functions) if order[:1] == names[:1]]
        if orders and all(map(str.isidentifier, names)):
            assert names in [order[: len(names)] for order in orders], f"{name}({listed}) takes {orders}"
            checked += 1
    assert checked > 20
