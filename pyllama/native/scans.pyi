from typing import Any

import numpy as np
from numpy.typing import NDArray

def all_finite(values: NDArray[np.floating[Any]]) -> bool: ...
def ranked(values: NDArray[np.floating[Any]], count: int) -> NDArray[np.intp]:
    """The indices of the `count` highest values, highest first, and the lower index first among equals."""

def find_ending(text: NDArray[np.int32], longest: int) -> tuple[int, int]:
    """Where the latest of the longest earlier occurrences of the text's ending ends, and its length; or zeros."""
