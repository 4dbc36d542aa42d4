"""The examples in the README, the manual and the docstrings run."""

import doctest
import re
from importlib import import_module
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from support import skl2onnx_or_skip

import fastsgd

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    namespace = {"__name__": "example"}
    for code in sorted(examples(page), key=lambda code: "skl2onnx" in code):  # It may skip.
        if "skl2onnx" in code:
            skl2onnx_or_skip()
        exec(code, namespace)
        plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_docstring_examples():
    names = [path.stem for path in Path(fastsgd.__file__).parent.glob("[a-z]*.py")]
    results = [doctest.testmod(import_module(f"fastsgd.{name}")) for name in names]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
