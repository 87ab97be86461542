"""Records how ik_llama.cpp stores the tests' numbers as Q6_0, and what it reads back.

python -m tools.record_kv_fixture ik_llama.cpp/build/ggml/src/libggml.so
"""

import argparse
import ctypes

import numpy as np

from tests.support.kv_types import Q6_0_RECORD, stored_numbers


class _InitParams(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("library")
    library = ctypes.CDLL(parser.parse_args().library)
    library.ggml_init(_InitParams(1024, None, False))  # fills its table of fp16 numbers
    numbers = stored_numbers("q6_0")
    stored, read = np.zeros((len(numbers), 26), np.uint8), np.zeros_like(numbers)
    library.quantize_row_q6_0(numbers.ctypes, stored.ctypes, ctypes.c_int64(numbers.size))
    library.dequantize_row_q6_0(stored.ctypes, read.ctypes, ctypes.c_int64(numbers.size))
    np.savez_compressed(Q6_0_RECORD, stored=stored, read=read)


if __name__ == "__main__":
    main()
