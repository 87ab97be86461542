"""Reads a model's weights from its files into native memory."""

import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from pyllama.errors import ModelError
from pyllama.modelfile import ModelFile, TensorInfo
from pyllama.modelfile.weight_types import BY_NUMBER, IkType
from pyllama.models.spec import IndexTable, Matrix, Vector
from pyllama.native.model import Model
from pyllama.native.runtime import Isa

OnLoad = Callable[[int, int], None]  # bytes done and in all; it may raise to stop the loading

INDEX_TABLE = ".ffn_gate_tid2eid.weight"  # the one tensor that holds no weights


def check_types(file: ModelFile, isa: Isa) -> None:
    """Refuse a file with a weight type that has no kernels."""
    for tensor in file.tensors.values():
        if not isa.panel_bytes(tensor.type, 256) and not tensor.name.endswith(INDEX_TABLE):
            known = ", ".join(kind.name for kind in BY_NUMBER.values() if isa.panel_bytes(kind, 256))
            raise ModelError(
                f"{tensor.path} stores {tensor.name} as {tensor.type.name}, which pyllama cannot compute with; "
                f"get a file that uses only {known}"
            )


def matrix_bytes(matrix: Matrix) -> int:
    """In its file."""
    return matrix.experts * matrix.rows * matrix.tensor.nbytes // _rows(matrix.tensor)


def load_weights(
    model: Model, on_load: OnLoad | None, *, check: bool = False, warm: bool = False, drop_cache: bool = False
) -> list[tuple[int, int]]:
    """Fill an allocated model, and return the address and size of each tensor that stays in its file.

    `check` looks for NaN and Inf. `warm` reads those tensors into the page cache; `drop_cache` keeps the others out.
    """
    sizes = list(map(matrix_bytes, model.matrices))
    read = [index for index in range(len(sizes)) if check or warm or index not in model.file_backed]
    done, total = 0, sum(sizes[index] for index in read)
    with ExitStack() as stack:
        paths = {matrix.tensor.path for matrix in model.matrices} | {vector.tensor.path for vector, _ in model.vectors}
        paths |= {table.tensor.path for table, _ in model.index_tables}
        files = {path: stack.enter_context(path.open("rb")).fileno() for path in paths}
        for vector, values in model.vectors:
            values[:] = _read_vector(files[vector.tensor.path], vector)
        for table, indices in model.index_tables:
            indices[:] = _read_indices(files[table.tensor.path], table)
        mapped = _map_experts(model, files)
        for index in read:
            if on_load:
                on_load(done, total)
            tensor = model.matrices[index].tensor
            try:
                expert = _load_matrix(model, index, files[tensor.path], check)
            except EOFError:
                raise _cut_short(tensor) from None
            except OSError as error:
                raise ModelError(f"cannot read {tensor.name} from {tensor.path}: {error.strerror}") from None
            if expert is not None:
                raise _not_finite(tensor, f", expert {expert}," if "_exps" in tensor.name else "")
            if drop_cache and index not in model.file_backed:
                os.posix_fadvise(files[tensor.path], tensor.offset, tensor.nbytes, os.POSIX_FADV_DONTNEED)
            done += sizes[index]
    if on_load:
        on_load(done, total)
    return mapped


def _load_matrix(model: Model, index: int, file: int, check: bool) -> int | None:
    matrix = model.matrices[index]
    if not matrix.transposes:
        return model.load(index, file, _offset(model, index), check)
    kind = gguf.GGMLQuantizationType(matrix.tensor.type)
    with open(os.memfd_create("transposed"), "wb") as made:
        with np.errstate(all="ignore"):  # `check` is what reports weights that are not finite
            for weights in _read_stack(file, matrix.transposes):
                made.write(gguf.quantize(np.ascontiguousarray(weights.T), kind).tobytes())
        made.flush()
        return model.load(index, made.fileno(), 0, check)


def _read_stack(file: int, matrix: Matrix) -> Iterator[NDArray[np.float32]]:
    tensor = matrix.tensor
    row_bytes = tensor.nbytes // _rows(tensor)
    for expert in range(matrix.experts):
        first_row = expert * tensor.shape[-2] + matrix.first_row
        data = os.pread(file, matrix.rows * row_bytes, tensor.offset + first_row * row_bytes)
        if len(data) < matrix.rows * row_bytes:
            raise EOFError
        yield _floats(data, tensor)


def _floats(data: bytes, tensor: TensorInfo) -> NDArray[np.float32]:
    """Of some whole rows of a tensor."""
    rows = np.frombuffer(data, np.uint8).reshape(-1, tensor.nbytes // _rows(tensor))
    if isinstance(tensor.type, IkType):  # only the kernels know these
        return Isa().multiply(tensor.type, rows, np.zeros((1, tensor.shape[-1]), np.float32))[1]
    return gguf.dequantize(rows, tensor.type)


def _rows(tensor: TensorInfo) -> int:
    return int(np.prod(tensor.shape[:-1]))


def _offset(model: Model, index: int) -> int:
    matrix = model.matrices[index]
    return matrix.tensor.offset + matrix.first_row * matrix.tensor.nbytes // _rows(matrix.tensor)


def _map_experts(model: Model, files: dict[Path, int]) -> list[tuple[int, int]]:
    tensors = {model.matrices[index].tensor for index in model.file_backed}
    paths = {tensor.path for tensor in tensors}
    maps = {path: mmap.mmap(files[path], 0, prot=mmap.PROT_READ) for path in paths}
    for index in model.file_backed:
        model.map(index, maps[model.matrices[index].tensor.path], _offset(model, index))
    return [(np.frombuffer(maps[t.path], np.uint8).ctypes.data + t.offset, t.nbytes) for t in tensors]


def _read_whole(file: int, tensor: TensorInfo) -> bytes:
    data = os.pread(file, tensor.nbytes, tensor.offset)
    if len(data) < tensor.nbytes:
        raise _cut_short(tensor)
    return data


def _read_indices(file: int, table: IndexTable) -> NDArray[np.int32]:
    tensor = table.tensor
    indices = np.frombuffer(_read_whole(file, tensor), np.int32).reshape(tensor.shape)
    if indices.min() < 0 or indices.max() >= table.bound:
        cause = f"{tensor.name} holds a number outside 0 to {table.bound - 1}"
        raise ModelError(f"{tensor.path} is damaged: {cause}; download or convert the model again")
    return indices


def _read_vector(file: int, vector: Vector) -> NDArray[np.float32]:
    tensor = vector.tensor
    values = _floats(_read_whole(file, tensor), tensor)
    values = values.reshape(tensor.shape).T if vector.transposed else values.reshape(vector.experts, -1)
    values = values[:, vector.first : vector.first + vector.size]
    if not np.isfinite(values).all():
        raise _not_finite(tensor, "")
    return values


def _cut_short(tensor: TensorInfo) -> ModelError:
    return ModelError(f"{tensor.path} was cut short while {tensor.name} was being read; download it again")


def _not_finite(tensor: TensorInfo, where: str) -> ModelError:
    return ModelError(
        f"{tensor.path} is damaged: {tensor.name}{where} holds NaN or Inf; download or quantize the model again"
    )
