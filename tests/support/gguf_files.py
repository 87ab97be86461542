"""Small GGUF files that are no model, written by the gguf package, and a way to read tensors back."""

import gguf
import numpy as np


def write_gguf(path, *, tensors=4, per_shard=0, prefix="t", prepare=lambda writer: None, **options):
    """Tensor i is a (3, 32) matrix full of i, in Q8_0 if i is odd. Returns the files."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "test", split_max_tensors=per_shard, **options)
    prepare(writer)
    for index in range(tensors):
        kind = gguf.GGMLQuantizationType.Q8_0 if index % 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(f"{prefix}{index}", gguf.quantize(np.full((3, 32), index, np.float32), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)


def values_of(tensor):
    """A TensorInfo's weights, as float32."""
    raw = np.fromfile(tensor.path, np.uint8, tensor.nbytes, offset=tensor.offset)
    return gguf.dequantize(raw.reshape(*tensor.shape[:-1], -1), tensor.type)
