"""The route that typesets formulas and colours code."""

import random

import pytest

from pyllama.server.page import rendering
from tests.support.http import Client


@pytest.fixture
def client(serve):
    return Client(serve(model=None)[1])


def formula(text):
    return {"kind": "formula", "text": text}


def code(language, text):
    return {"kind": "code", "language": language, "text": text}


def render(client, *items):
    return client.post("/page/render", {"items": items}).json()["results"]


def outline(tree):
    if isinstance(tree, str):
        return tree
    inner = "".join(map(outline, tree[2:]))
    return {"mtr": f"[{inner}]", "mtd": f"({inner})"}.get(tree[0], inner)


def test_formulas_as_models_write_them(client):
    expected = {
        r"\begin{aligned}a&=b\\c&=d\end{aligned}": "[(a)(=b)][(c)(=d)]",
        r"a\\b": "[(a)][(b)]",
        r"\begin{pmatrix}1&2\end{pmatrix}^T": "([(1)(2)])T",
        "50% + 1": "50%+1",
        r"\mathbb{RN} \mathbf{xy} \mathcal{LA} \boldsymbol{\alpha}": "ℝℕ𝐱𝐲ℒ𝒜𝜶",
        r"\text{<b>\$&amp;}": "<b>$&amp;",
        r"\unheard x": r"\unheardx",
    }
    assert list(map(outline, render(client, *map(formula, expected)))) == list(expected.values())
    assert render(client, formula("x^"), formula("{" * 100 + "x" + "}" * 100)) == [None, None]


def test_the_runs_of_code_spell_it(client):
    assert render(client, code("py", "if 1: # 🙂"), code("unheard", "x")) == [
        [["keyword", "if"], ["", " "], ["number", "1"], ["", ": "], ["comment", "# 🙂"]],
        None,
    ]
    rng = random.Random(0)
    pieces = [*"\n\n\t \"'#<>{}$\\é🙂", "if", "12", "/*", "x"]
    languages = ["python", "c++", "js", "bash", "yml", "html", "php", "jsonc", "diff", "rust", "sql"]
    items = [code(language, "".join(rng.choices(pieces, k=40))) for language in languages * 3]
    assert ["".join(text for _, text in runs) for runs in render(client, *items)] == [item["text"] for item in items]


def test_work_past_its_cpu_time_is_stopped(client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(rendering, "SECONDS", 0.001)
        assert render(client, code("cpp", "x = 1\n" * 16_000)) == [None]
    assert render(client, code("cpp", "1")) == [[["number", "1"]]]


def test_limits(client):
    for items in ([formula("x" * 4001)], [code("c", "x" * 100_001)], [formula("x")] * 65):
        assert "items" in client.post("/page/render", {"items": items}).error(400, "invalid_request_error")
