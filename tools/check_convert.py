"""Convert tiny random checkpoints with pyllama and with llama.cpp's converter, and compare the files.

python -m tools.check_convert PATH/TO/llama.cpp [MODEL_TYPE ...]

Run it where torch and transformers are installed beside pyllama. transformers writes the checkpoints, in shards, and
its logits are also compared with those of the tests' plain forward pass over the converted file.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from gguf import TokenType

from pyllama.modelfile import ModelFile, open_model
from pyllama.modelfile.convert import convert
from pyllama.models import describe
from tests.support.gguf_files import values_of
from tests.support.reference import reference_logits

PROMPT = list(range(100, 190))
TOLERANCE = 1e-3  # of a logit
# These concern only the spaces that llama.cpp adds to text or takes out of it.
UNWRITTEN = ("tokenizer.ggml.add_space_prefix", "tokenizer.ggml.clean_spaces")

COMMON = {
    "vocab_size": 151936, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 256, "bos_token_id": None, "eos_token_id": None,
}  # fmt: skip
SCALES = {"attention_multiplier": 0.125, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "head_dim": 64}
YARN = {"rope_type": "yarn", "rope_theta": 5000.0, "factor": 4.0, "original_max_position_embeddings": 64}
CASES: dict[str, dict[str, Any]] = {
    "llama": {"attention_bias": True},
    "mixtral": {"num_local_experts": 4},
    "granite": SCALES | {"tie_word_embeddings": True},
    "granitemoe": SCALES | {"num_local_experts": 4},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 64, "rope_parameters": YARN},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True},
    "afmoe": {
        **EXPERTS, "num_dense_layers": 1, "num_shared_experts": 2, "sliding_window": 32, "mup_enabled": True,
        "score_func": "sigmoid", "route_norm": True, "route_scale": 2.5,
    },
}  # fmt: skip


def write_tokenizer(peer: Path, folder: Path) -> None:
    """llama.cpp's converter accepts only tokenizers that it knows, so rebuild Qwen2's from its test vocabulary."""
    keys = open_model(peer / "models/ggml-vocab-qwen2.gguf").metadata
    tokens = list(zip(keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"], strict=True))
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={text: index for index, (text, kind) in enumerate(tokens) if kind == TokenType.NORMAL},
        merges=[tuple(merge.split(" ")) for merge in keys["tokenizer.ggml.merges"]],
        chat_template="{{ messages }}",
    )
    tokenizer.add_tokens([text for text, kind in tokens if kind == TokenType.CONTROL], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(folder)


def write_checkpoint(model_type: str, folder: Path) -> Any:
    """Saves a model, and gives its logits after each token of PROMPT."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **COMMON | CASES[model_type])
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.copy_(torch.randn_like(weight) * 0.1 + ("norm" in name))
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="200KB")
    exact = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    return exact(torch.tensor([PROMPT])).logits[0].numpy()


def differences(ours: ModelFile, theirs: ModelFile) -> Iterator[str]:
    for name in sorted(ours.tensors.keys() | theirs.tensors.keys()):
        a, b = ours.tensors.get(name), theirs.tensors.get(name)
        if a is None or b is None or a.type != b.type or not np.array_equal(values_of(a), values_of(b)):
            yield f"the tensor {name}"
    # We write some keys that the peer leaves to their defaults. Those under "general." only describe the model.
    for key, value in theirs.metadata.items():
        describes = key.startswith("general.") and key != "general.architecture"
        if not describes and key not in UNWRITTEN and ours.metadata.get(key) != value:
            yield f"the key {key} ({ours.metadata.get(key)!r:.40} against {value!r:.40})"


def check(model_type: str, peer: Path, scratch: Path) -> bool:
    folder, ours, theirs = scratch / model_type, scratch / "ours.gguf", scratch / "theirs.gguf"
    shutil.copytree(scratch / "tokenizer", folder)
    expected = write_checkpoint(model_type, folder)
    convert(folder, ours, "F16", name=model_type)
    command = [sys.executable, str(peer / "convert_hf_to_gguf.py"), str(folder), "--outtype=f16", f"--outfile={theirs}"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"llama.cpp's converter failed on {model_type}:\n{result.stderr[-2000:]}")
    file = open_model(ours)
    found = list(differences(file, open_model(theirs)))
    error = np.abs(reference_logits(describe(file), PROMPT) - expected).max()
    print(f"{model_type}: {len(file.tensors)} tensors; differs from llama.cpp in {', '.join(found) or 'nothing'}")
    print(f"  the logits differ from transformers' by at most {error:.1e}", flush=True)
    return not found and bool(error < TOLERANCE)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", type=Path, help="llama.cpp's source tree")
    parser.add_argument("model_types", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)} (default: all)")
    arguments = parser.parse_args()
    if unknown := set(arguments.model_types) - CASES.keys():
        parser.error(f"there is no case {min(unknown)!r}")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        write_tokenizer(arguments.peer, Path(scratch) / "tokenizer")
        results = [check(model_type, arguments.peer, Path(scratch)) for model_type in arguments.model_types]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
