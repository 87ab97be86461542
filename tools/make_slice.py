"""Writes a slice of a large model as a GGUF, with random weights. The text it generates is noise.

Every layer has the real model's widths, head counts and quantization types, so a kernel sees the real shapes. Most
slices give up layers, and keep the real number of tokens for each expert.

step35-whole gives up experts instead. A token reads as much as in the real model, and a prompt of 256 tokens gives each
expert as many tokens as one of 4096 does there.

    python -m tools.make_slice step35 step35.gguf                # 8.1 GB
    python -m tools.make_slice afmoe afmoe.gguf                  # 8.6 GB
    python -m tools.make_slice gpt-oss gpt-oss.gguf              # 5.2 GB
    python -m tools.make_slice qwen3.5 qwen3.5.gguf              # 15 GB: 4 layers of the 397B
    python -m tools.make_slice step35-mtp step35-mtp.gguf        # 8.8 GB: the step35 slice with three MTP heads
    python -m tools.make_slice step35-whole step35-whole.gguf    # 10 GB: all 45 layers, with 18 experts
    python -m tools.make_slice kimi-k2 kimi-k2.gguf              # 5.4 GB: 4 layers, with 64 experts
    python -m tools.make_slice glm-5 glm-5.gguf                  # 4.8 GB: likewise
    python -m tools.make_slice deepseek-v4 deepseek-v4.gguf      # 5.1 GB: 5 layers, with 64 experts
    python -m tools.make_slice step35 small.gguf --experts 16 --shard-tensors 6    # a split model
"""

import argparse
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Q
from numpy.typing import NDArray

from tools.shapes import SLICES
from tools.shapes.parts import Tensor

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
rng = np.random.default_rng(0)


def half(values: NDArray[Any]) -> NDArray[Any]:
    return values.astype(np.float16).view(np.uint8).reshape(-1, 2)


def random_blocks(qtype: Q, count: int, std: float) -> NDArray[Any]:
    """Valid quantized blocks whose weights have zero mean and about the given deviation."""
    blocks = rng.integers(0, 256, (count, gguf.GGML_QUANT_SIZES[qtype][1]), dtype=np.uint8)
    d = std * rng.uniform(0.7, 1.3, count)
    sign = rng.choice([-1, 1], count)
    if qtype in (Q.Q4_0, Q.Q5_0, Q.Q8_0):
        blocks[:, :2] = half(sign * d / {Q.Q4_0: 4.6, Q.Q5_0: 9.2, Q.Q8_0: 74}[qtype])
    elif qtype == Q.MXFP4:
        blocks[:, 0] = 128 + np.round(np.log2(d / 5.85))
    elif qtype == Q.Q4_1:
        blocks[:, :2], blocks[:, 2:4] = half(d / 4.6), half(-7.5 * d / 4.6)
    elif qtype in (Q.Q4_K, Q.Q5_K):
        centre, spread = (7.5, 4.6) if qtype == Q.Q4_K else (15.5, 9.2)
        blocks[:, :2], blocks[:, 2:4] = half(d / (36 * spread)), half(centre * d / (36 * spread))
        blocks[:, 8:12] = blocks[:, 4:8]  # each sub-block's minimum equals its scale
        blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
    else:
        assert qtype == Q.Q6_K
        blocks[:, -2:] = half(d / (74 * 18.5))
    return blocks


def data(t: Tensor) -> NDArray[Any]:
    std = t.std or t.shape[-1] ** -0.5
    if t.type == Q.I32:
        return rng.random((t.shape[0], t.bound)).argsort()[:, : t.shape[1]].astype(np.int32)
    if t.type == Q.F32:
        return (rng.standard_normal(t.shape) * std + t.mean + ("norm" in t.name)).astype(np.float32)
    count = int(np.prod(t.shape)) // gguf.GGML_QUANT_SIZES[t.type][0]
    pool = random_blocks(t.type, min(count, 100_003), std)  # a prime, so no two rows repeat
    return np.resize(pool, gguf.quant_shape_to_byte_shape(t.shape, t.type))


def add_vocabulary(writer: gguf.GGUFWriter, pre: str, size: int) -> None:
    """A byte-level BPE: three control tokens, 256 bytes, then pairs and triples of bytes as filler."""
    control = ["<|begin_of_text|>", "<|im_start|>", "<|im_end|>"]
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [chr(c) for c in (*printable, *range(256, 512 - len(printable)))]
    letters = alphabet[:94] + alphabet[188:221]
    triples = ((a + b, c) for a, b, c in itertools.product(letters, repeat=3))
    pairs = list(itertools.islice(itertools.chain(itertools.product(letters, letters), triples), size - 259))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(control + alphabet + [a + b for a, b in pairs])
    writer.add_token_types([gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.NORMAL] * (size - 3))
    writer.add_token_merges([f"{a} {b}" for a, b in pairs])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(2)
    writer.add_chat_template(CHATML)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", choices=SLICES)
    parser.add_argument("path", type=Path)
    parser.add_argument("--experts", type=int, help="in place of the slice's own number")
    parser.add_argument("--shard-tensors", type=int, default=0, help="split, with this many tensors a shard")
    args = parser.parse_args()

    model = SLICES[args.name](**({"experts": args.experts} if args.experts else {}))
    writer = gguf.GGUFWriter(args.path, model.architecture, split_max_tensors=args.shard_tensors)
    add: dict[type, Callable[[str, Any], None]] = {
        int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool, list: writer.add_array,
        str: writer.add_string,
    }  # fmt: skip
    for key, value in model.keys.items():
        add[type(value)](f"{model.architecture}.{key}", value)
    add_vocabulary(writer, model.pre_tokenizer, model.vocabulary)
    for t in model.tensors:
        shape = gguf.quant_shape_to_byte_shape(t.shape, t.type)
        writer.add_tensor_info(t.name, shape, np.dtype(np.uint8), t.nbytes, t.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for t in model.tensors:
        writer.write_tensor_data(data(t))
    writer.close()


if __name__ == "__main__":
    main()
