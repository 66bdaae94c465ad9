"""Keys for numbers and attributes, for tables in which Python's own equality would be too loose.

>>> 0.0 == -0.0, fingerprint(0.0) == fingerprint(-0.0)
(True, False)
"""

import hashlib
from collections.abc import Hashable
from typing import Any

import numpy as np


def fingerprint(value: Any) -> tuple[Any, ...]:
    """A key that tells 1 from 1.0 from True and 0.0 from -0.0, and finds NaN equal to itself."""
    if isinstance(value, (float, complex, np.generic)):
        return type(value), repr(value)
    if isinstance(value, (tuple, list)):
        return tuple(map(fingerprint, value))
    if isinstance(value, dict):
        return tuple((name, fingerprint(item)) for name, item in value.items())
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, slice):
        return slice, fingerprint((value.start, value.stop, value.step))
    return type(value), (value if isinstance(value, Hashable) else repr(value))
