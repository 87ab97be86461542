"""Record how ik_llama.cpp dequantizes random bytes of each of its own weight types, so that the tests need no peer.

python -m tools.record_ik_types PATH/TO/llama-quantize
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyllama.modelfile import open_model
from pyllama.modelfile.weight_types import IkType, storage
from tests.support.blocks import random_weights
from tests.support.ik_types import RECORD
from tests.support.tiny_models import write_model

TENSOR = "blk.0.ffn_up.weight"  # the program converts it whatever its shape
ROWS = 8  # two units of an interleaved type


def converted(program: str, stored: NDArray[np.uint8], kind: IkType) -> NDArray[np.float32]:
    with tempfile.TemporaryDirectory() as folder:
        source = write_model("llama", Path(folder, "source.gguf"), stored={TENSOR: (stored, kind)})
        command = [program, "--allow-requantize", "--pure", str(source), "floats.gguf", "F32", "1"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if result.returncode:
            sys.exit(f"{result.stderr[-2000:]}\n{program} failed on {kind.name}; is it ik_llama.cpp's?")
        tensor = open_model(Path(folder, "floats.gguf")).tensors[TENSOR]
        return np.fromfile(tensor.path, np.float32, tensor.nbytes // 4, offset=tensor.offset).reshape(tensor.shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", help="ik_llama.cpp's llama-quantize")
    args = parser.parse_args()
    if not (program := shutil.which(args.program)):
        parser.error(f"{args.program} is not a program; give the path of llama-quantize")
    arrays: dict[str, Any] = {}
    for kind in IkType:
        columns = 256 + storage(kind).block_weights
        stored = random_weights(kind, ROWS, columns, np.random.default_rng(kind.value))
        arrays[f"{kind.name} stored"] = stored
        arrays[f"{kind.name} floats"] = converted(str(Path(program).absolute()), stored, kind)
    np.savez_compressed(RECORD, **arrays)
    print(RECORD)


if __name__ == "__main__":
    main()
