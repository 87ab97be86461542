"""Copies a model with random weights of one of ik_llama.cpp's own types in place of its matrices, for timing.

    python -m tools.make_stand_in granite-F16.gguf IQ2_KT granite-IQ2_KT.gguf

That program takes hours of one core to quantize even a small model to some types. Here each matrix keeps the spread of
its weights, and the norms and routers stay as they are. One whose shape the type cannot have becomes IQ4_K.
"""

import argparse
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from pyllama.modelfile.weight_types import IkType, storage
from tests.support.blocks import dequantize, random_weights
from tests.support.tiny_models import add_stored

SAMPLE_ROWS = 16


def random_like(tensor: gguf.ReaderTensor, shape: tuple[int, ...], kind: IkType) -> NDArray[Any]:
    rng, columns = np.random.default_rng(tensor.data_offset), shape[-1]
    spread = dequantize(tensor.data.reshape(-1, tensor.data.shape[-1])[:SAMPLE_ROWS], tensor.tensor_type).std()
    largest = spread / dequantize(random_weights(kind, SAMPLE_ROWS, columns, rng, (1, 1)), kind).std()
    stored: NDArray[Any] = random_weights(kind, tensor.n_elements // columns, columns, rng, (largest, largest))
    return stored.reshape(*shape[:-1], -1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("type", choices=IkType.__members__)
    parser.add_argument("target", type=Path)
    args = parser.parse_args()
    if not args.source.is_file():
        parser.error(f"{args.source} is not a file")
    reader = gguf.GGUFReader(args.source)
    writer = gguf.GGUFWriter(args.target, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        # The writer has added the architecture, and the source's file type would name the wrong quant.
        if not key.startswith("GGUF.") and key not in ("general.architecture", "general.file_type"):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        shape = tuple(map(int, tensor.shape[::-1]))
        kinds = [kind for kind in (IkType[args.type], IkType.IQ4_K) if storage(kind).allows(shape)]
        if kinds and len(shape) > 1 and "ffn_gate_inp" not in tensor.name:
            add_stored(writer, tensor.name, random_like(tensor, shape, kinds[0]), kinds[0])
        else:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
