"""add_rows without atomic additions, for `use_deterministic_algorithms`. It sorts, so a CUDA graph cannot hold it."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from minigrad.base import dtypes
from minigrad.base.meta import Meta
from minigrad.devices.cache import read_source
from minigrad.devices.cuda import driver, nvrtc
from minigrad.devices.cuda.dialect import THREADS
from minigrad.devices.determinism import are_deterministic_algorithms_enabled


@functools.cache
def row_kernels() -> Any:
    return nvrtc.load(read_source("cuda/rows.cu"))


def accepts(rows: Meta, ids: Meta, *, count: int) -> bool | str:
    if rows.dtype is dtypes.int64:
        return "integers have the same sum in any order"
    return are_deterministic_algorithms_enabled() or "deterministic algorithms are off"


def add_rows(rows: Any, ids: Any, *, count: int) -> Any:
    xp, dtype = driver.cupy(), dtypes.from_numpy(rows.dtype)
    terms = rows.astype(dtypes.widened(dtype).numpy, order="C", copy=False)
    table = xp.zeros((count, *rows.shape[ids.ndim :]), terms.dtype)
    if rows.size:
        ids = ids.astype(np.int64, copy=False).ravel()
        order = xp.argsort(ids)  # which is stable
        real = dtypes.from_numpy(terms.real.dtype)
        total = terms.nbytes // real.itemsize
        arguments = terms, ids[order], order, table, np.int64(total), np.int64(total // ids.size)
        row_kernels().get_function(f"add_rows_in_order_{real}")((-(-total // THREADS),), (THREADS,), arguments)
    return table.astype(rows.dtype, copy=False)
