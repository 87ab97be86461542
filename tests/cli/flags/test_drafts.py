"""Both peers' flags for speculation."""

import pytest

from pyllama.cli.flags.engine import engine_config
from pyllama.engine.config import EngineConfig
from tests.cli.flags.test_serve import parse, refusal


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("--spec-type draft-mtp", {}),
        ("-mtp", {}),
        (["--spec-type", "ngram-mod,DRAFT-MTP", "-md", __file__], {"draft_model": __file__}),
        ("--spec-draft-n-max 2 --spec-draft-n-min 2", {"draft_max": 2, "draft_min": 2}),
        ("--draft-max 16 --draft-p-min 0.5", {"draft_max": 16, "draft_p_min": 0.5}),
        ("--spec-type mtp:n_max=1,p_min=0.25,heads=2", {"draft_max": 1, "draft_p_min": 0.25, "draft_heads": 2}),
        ("--spec-type ngram-mod:n_max=64,n_min=64 --spec-type mtp:heads=0", {}),
        ("--spec-type mtp:n_max=1 --spec-draft-n-max 3", {"draft_max": 3}),
        ("--spec-type ngram-simple", {"draft_heads": 0}),
        ("-no-mtp", {"draft_heads": 0}),
        ("--spec-type none", {"speculate": False}),
    ],
)
def test_settings(line, settings, caplog):
    assert engine_config(parse(line)) == EngineConfig(**settings) and not caplog.messages


@pytest.mark.parametrize(
    "line", ["--spec-type draft-eagle3", "-md absent.gguf", "--draft-min 5 -mtprot q4_0 --spec-ckpt-mode auto"]
)
def test_what_pyllama_lacks_gets_one_warning(line, caplog):
    assert engine_config(parse(line)) == EngineConfig()
    assert len(caplog.messages) == 1 and caplog.messages[0].startswith("ignoring")


def test_a_bad_option_is_named():
    assert "after n_max=" in refusal("--spec-type mtp:n_max=many")
