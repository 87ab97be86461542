"""A file's tensors, checked for shape as they are taken, so that those left over can be refused."""

from dataclasses import replace

from gguf import GGMLQuantizationType

from pyllama.modelfile import ModelFile, TensorInfo
from pyllama.modelfile.weight_types import WeightType, storage
from pyllama.models.faults import damaged, quote, unsupported
from pyllama.models.spec import IndexTable, Matrix, Vector


def transposed(matrix: Matrix, shape: tuple[int, int, int], kind: WeightType) -> Matrix:
    """What loading makes of a matrix: each expert's transpose, stored in this type and cut to this shape."""
    nbytes = storage(kind).nbytes(shape)
    return Matrix(replace(matrix.tensor, type=kind, shape=shape, nbytes=nbytes), 0, shape[1], transposes=matrix)


class Tensors:
    """Names are given without `.weight`."""

    def __init__(self, file: ModelFile) -> None:
        self._path = file.path
        self._all = file.tensors
        self._taken: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return f"{name}.weight" in self._all

    def has_bias(self, name: str) -> bool:
        return f"{name}.bias" in self._all

    def has_block(self, index: int) -> bool:
        return any(name.startswith(f"blk.{index}.") for name in self._all)

    def last_dimension(self, name: str) -> int:
        tensor = self._find(f"{name}.weight")
        if not tensor.shape or tensor.shape[-1] < 1:
            raise damaged(self._path, f"the tensor {tensor.name} is empty")
        return tensor.shape[-1]

    def vector(self, name: str, size: int, suffix: str = "weight") -> Vector:
        return Vector(self._take(f"{name}.{suffix}" if suffix else name, (size,)), 0, size)

    def single_row(self, name: str, size: int) -> Vector:
        """A matrix of one row, which a file may store as a vector."""
        return self.vectors(name, 1, size) if len(self._find(f"{name}.weight").shape) == 2 else self.vector(name, size)

    def columns(self, name: str, count: int, size: int) -> Vector:
        return Vector(self._take(f"{name}.weight", (size, count)), 0, size, transposed=True)

    def vectors(self, name: str, count: int, size: int) -> Vector:
        return Vector(self._take(f"{name}.weight", (count, size)), 0, size)

    def indices(self, name: str, shape: tuple[int, int], bound: int) -> IndexTable:
        tensor = self._take(f"{name}.weight", shape)
        if tensor.type != GGMLQuantizationType.I32:
            raise damaged(
                tensor.path, f"the tensor {tensor.name} has the type {tensor.type.name} where I32 is expected"
            )
        return IndexTable(tensor, bound)

    def leading(self, name: str, size: int) -> Vector | None:
        """The first `size` elements of a vector that may be longer, or absent."""
        if name not in self:
            return None
        return Vector(self.vector(name, max(size, self.last_dimension(name))).tensor, 0, size)

    def table(self, name: str, *shape: int) -> Matrix:
        """A matrix that can have no bias, such as the embedding."""
        return Matrix(self._take(f"{name}.weight", shape), 0, shape[-2])

    def experts(self, name: str, experts: int, rows: int, columns: int) -> Matrix:
        bias = Vector(self._take(f"{name}.bias", (experts, rows)), 0, rows) if f"{name}.bias" in self._all else None
        return Matrix(self._take(f"{name}.weight", (experts, rows, columns)), 0, rows, bias)

    def stack(self, name: str, count: int, rows: int, columns: int) -> Matrix:
        """Matrices without a bias, which a file may have flattened into one."""
        shape = (count, rows, columns)
        flat = len(self._find(f"{name}.weight").shape) == 2
        tensor = self._take(f"{name}.weight", (count * rows, columns) if flat else shape)
        return Matrix(replace(tensor, shape=shape), 0, rows)

    def projection(self, name: str, rows: int, columns: int) -> Matrix:
        return Matrix(self._take(f"{name}.weight", (rows, columns)), 0, rows, self._bias(name, rows))

    def fused(self, name: str, parts: dict[str, int], columns: int) -> list[Matrix]:
        """The projections that one tensor stacks, given by name and rows. Their biases are fused too, or separate."""
        whole = self.projection(name, sum(parts.values()), columns)
        matrices = []
        first = 0
        for part, rows in parts.items():
            bias = Vector(whole.bias.tensor, first, rows) if whole.bias else self._bias(part, rows)
            matrices.append(Matrix(whole.tensor, first, rows, bias))
            first += rows
        return matrices

    def skip(self, prefix: str) -> None:
        """Allow the tensors whose names continue this one after a dot to go unused."""
        self._taken.update(name for name in self._all if name.startswith(f"{prefix}."))

    def refuse_surplus(self, skipped_blocks: range) -> None:
        """A tensor that nothing took stands for a step that we would leave out, with wrong text as the only sign."""
        skipped = tuple(f"blk.{index}." for index in skipped_blocks)
        surplus = [name for name in self._all if name not in self._taken and not name.startswith(skipped)]
        if surplus:
            others = f" (and {len(surplus) - 1} more)" if len(surplus) > 1 else ""
            raise unsupported(self._path, f"the tensor {quote(surplus[0])}{others} has no use in this architecture")

    def _bias(self, name: str, rows: int) -> Vector | None:
        return self.vector(name, rows, "bias") if f"{name}.bias" in self._all else None

    def _find(self, name: str) -> TensorInfo:
        if name not in self._all:
            raise damaged(self._path, f"the tensor {name} is missing")
        return self._all[name]

    def _take(self, name: str, shape: tuple[int, ...]) -> TensorInfo:
        tensor = self._find(name)
        if tensor.shape != shape:
            raise damaged(tensor.path, f"the tensor {name} has the shape {tensor.shape} where {shape} is expected")
        self._taken.add(name)
        return tensor
