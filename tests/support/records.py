"""llama.cpp's log-probabilities for the tiny models, as tools/record_fixtures.py stores them."""

import hashlib
from collections.abc import Sized
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from pyllama.modelfile import open_model
from tests.support.tiny_models import CASES, F32, Q4_0, Q8_0, VOCABULARY, random_integers

FOLDER = Path(__file__).parents[1] / "fixtures" / "llama_cpp"
TOKENS: list[int] = (random_integers("tokens", 96) % VOCABULARY).tolist()
# Every third position, and those on both sides of the window's end and of powers of two.
POSITIONS = sorted({*range(2, len(TOKENS), 3), 0, 1, 15, 16, 31, 33, 63, 64})
# For summaries of 128 positions, which a few cases have a second record of.
LONG_TOKENS: list[int] = (random_integers("long tokens", 320) % VOCABULARY).tolist()
LONG_POSITIONS = [126, 127, 128, 129, 200, 254, 255, 256, 282, 283, 300, 319]
LONG_RECORDED = ["deepseek4", "deepseek4-wide"]
TOP = 20

# Tolerances for the differences. Rounding to 8 bits can swap an expert, so only the mean is bounded there.
EXACT_LARGEST = 1e-3  # F32 weights and an F32 cache
F16_MEAN = 0.01  # F32 weights and an f16 cache
QUANTIZED_MEAN = 0.2  # quantized weights or a quantized cache
# Where an indexer chooses the keys, the rounding of an f16 cache swaps one now and then.
SPARSE_MEAN, SPARSE_MEDIAN = 0.08, 0.01

QUANTIZED = [(name, kind) for name in ("step35", "afmoe", "qwen3moe", "llama") for kind in (Q8_0, Q4_0)]
QUANTIZED += [("gpt-oss", GGMLQuantizationType.MXFP4), ("mimo2", Q8_0), ("minimax-m2", Q8_0)]
QUANTIZED += [("deepseek2", Q8_0), ("deepseek2", Q4_0)]
QUANTIZED += [("qwen35moe", Q8_0), ("qwen3next", Q4_0)]
RECORDED = [(name, F32) for name, case in CASES.items() if not case.twin] + QUANTIZED


def record_path(name: str, weight_type: GGMLQuantizationType) -> Path:
    return FOLDER / f"{CASES[name].twin or name}.{weight_type.name.lower()}.npz"


def long_record_path(name: str) -> Path:
    return FOLDER / f"{name}.long.npz"


def positions_in(tokens: Sized) -> list[int]:
    """The recorded ones, of TOKENS or of LONG_TOKENS."""
    return {len(TOKENS): POSITIONS, len(LONG_TOKENS): LONG_POSITIONS}[len(tokens)]


def checksum(model: Path) -> str:
    """Of the weights alone: the bytes of a header may change with the gguf package."""
    digest = hashlib.sha256()
    for name, tensor in sorted(open_model(model).tensors.items()):
        digest.update(name.encode())
        digest.update(np.fromfile(tensor.path, np.uint8, tensor.nbytes, offset=tensor.offset).tobytes())
    return digest.hexdigest()


def is_close(gaps: NDArray[np.float64], name: str) -> bool:
    """Whether a case's differences are within the tolerance for F32 weights and an f16 cache."""
    if "attention.indexer.top_k" in CASES[name].keys:
        return bool(gaps.mean() <= SPARSE_MEAN and np.median(gaps) <= SPARSE_MEDIAN)
    return bool(gaps.mean() <= F16_MEAN)


def differences(logits: NDArray[np.float32], name: str, weight_type: GGMLQuantizationType = F32) -> NDArray[np.float64]:
    """How far the log-probabilities from `logits` for TOKENS lie from the recorded ones, as (POSITIONS, TOP)."""
    return differences_from(logits, record_path(name, weight_type))


def differences_from(logits: NDArray[np.float32], path: Path) -> NDArray[np.float64]:
    assert logits.shape[1:] == (VOCABULARY,)
    rows = logits[positions_in(logits)].astype(np.float64)
    log_probs = rows - np.logaddexp.reduce(rows, axis=-1, keepdims=True)
    with np.load(path) as record:
        return np.asarray(np.abs(np.take_along_axis(log_probs, record["ids"], axis=-1) - record["log_probs"]))
