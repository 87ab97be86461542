"""`pyllama info` plans each flagship at its full size, from keys and shapes alone."""

import json

import pytest

from pyllama.cli import info
from pyllama.cli.flags.engine import ModelSource
from pyllama.cli.main import main
from tests.support.machines import machine
from tools.shapes import FLAGSHIPS

# Billions of parameters, and the bytes that one more token of context takes in an f16 cache. Windows do not grow.
EXPECTED = {
    "Step-3.5-Flash": (197, 49_152),
    "Trinity-Large": (399, 61_440),
    "GLM-4.7": (355, 376_832),
    "MiniMax-M2": (229, 253_952),
    "MiniMax-M3": (428, 137_472),
    "MiMo-V2.5": (310, 23_040),
    "gpt-oss-120b": (117, 36_864),
    "DeepSeek-V3": (671, 70_272),
    "DeepSeek-V3.2": (671, 85_888),
    "DeepSeek-V4-Flash": (284, 6_880 + 20 * 8),  # 20 layers have a summary in every other page, and room in each
    "Kimi-K2": (1026, 70_272),
    "GLM-5": (744, 109_824),
    "GLM-5.2": (744, 95_232),
    "Qwen3.5-397B": (397, 30_720),
}
CONTEXTS = (32768, 65536)


@pytest.mark.parametrize("name", FLAGSHIPS)
def test_size_and_kv_bytes_a_token(monkeypatch, capsys, name):
    file = FLAGSHIPS[name]().headers()
    monkeypatch.setattr(ModelSource, "preview", lambda _: file)
    monkeypatch.setattr(info, "read_topology", lambda: machine([64, 64], free=768))

    def plan(context):
        assert main(["info", "-m", str(file.path), "-c", str(context), "-np", "1", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["plan"]

    short, long = map(plan, CONTEXTS)
    billions, bytes_a_token = EXPECTED[name]
    assert file.parameters == pytest.approx(billions * 1e9, rel=0.01)
    assert long["kv"] - short["kv"] == bytes_a_token * (CONTEXTS[1] - CONTEXTS[0])
    assert sum(node["weights"] for node in long["nodes"]) == pytest.approx(file.size, rel=0.03)
    assert long["fits"]
