"""cuDNN's attention, with the `cudnn` extra. A compiled step uses it where it beats the built-in kernels.

It is given only 16-bit floats without a mask. It takes no call with dropout either, because it would draw other bits
than eager mode and the CPU do.
"""

import functools
import importlib
import importlib.util
import math
import os
import warnings
from typing import Any

from minigrad.base import Shape, Window, dtypes
from minigrad.devices.common.planned import Job
from minigrad.devices.cuda import driver
from minigrad.devices.cuda.launch import LibraryCall

_find_spec = functools.cache(importlib.util.find_spec)


def is_wanted() -> bool:
    return os.environ.get("MINIGRAD_CUDNN") != "0" and _find_spec("cudnn") is not None


@functools.cache
def _library() -> tuple[Any, Any] | None:
    try:
        cudnn = importlib.import_module("cudnn")
        if tuple(map(int, cudnn.__version__.split(".")[:2])) < (1, 13):  # for generate_stats
            raise ImportError(f"its frontend {cudnn.__version__} is older than 1.13")
        return cudnn, cudnn.create_handle()
    except (ImportError, OSError, RuntimeError, AttributeError, AssertionError) as error:  # it asserts one libcudnn
        cure = "Install the cudnn extra and empty the kernel cache, or set MINIGRAD_CUDNN=0"
        warnings.warn(f"cuDNN does not load, so attention uses the built-in kernels: {error}. {cure}", stacklevel=2)
        return None


def _windows(job: Job) -> list[Window]:
    return [*filter(None, job.inputs), *job.outputs]


def problem(job: Job, *, causal: bool, scale: float, dropout: float, **_: Any) -> tuple[Any, ...] | None:
    """None if cuDNN is not to try the job. The built-in kernels took it, so its rows are aligned."""
    q, mask = job.inputs[-5], job.inputs[-2]
    if mask is not None or q.dtype not in dtypes.FLOATS16 or len(job.outputs) > 3:  # `_graph` describes none of these
        return None
    wants_log_total = len(job.outputs) == 3 and job.inputs[1] is not None
    is_expanded = any(n > 1 and not step for x in _windows(job) for n, step in zip(x.shape, x.strides, strict=True))
    if dropout or job.outputs[0].ndim != 4 or wants_log_total or is_expanded or not is_wanted():
        return None
    windows = []
    for x in _windows(job):
        shape, strides = (*x.shape, 1)[:4], (*x.strides, 1)[:4]  # log_total has a last axis too
        strides = tuple(strides[d] if shape[d] > 1 else math.prod(shape[d + 1 :]) for d in range(4))
        windows.append((shape, strides, x.dtype))
    return bool(causal), float(scale), *windows


def call(job: Job, problem: tuple[Any, ...]) -> LibraryCall | None:
    """cuDNN's way to do the job, if it loads and has one."""
    if (library := _library()) is None:
        return None
    cudnn, handle = library
    cudnn.set_stream(handle=handle, stream=0)  # the one that it was last given may be gone
    if (built := _graph(cudnn, handle, *problem)) is None:
        return None
    graph, tensors = built

    def queue(workspace: int, *addresses: int) -> None:
        cudnn.set_stream(handle=handle, stream=driver.cupy().cuda.get_current_stream().ptr)
        graph.execute(dict(zip(tensors, addresses, strict=True)), workspace, handle=handle)

    return LibraryCall(queue, _windows(job), max(graph.get_workspace_size(), 1))


@functools.lru_cache(64)
def _graph(
    cudnn: Any, handle: Any, causal: bool, scale: float, *windows: tuple[Shape, Shape, dtypes.DType]
) -> tuple[Any, list[Any]] | None:
    """The graph and its tensors, in the order of the windows; or None if cuDNN does not support the call."""
    kinds = cudnn.data_type
    types = {dtypes.float16: kinds.HALF, dtypes.bfloat16: kinds.BFLOAT16, dtypes.float32: kinds.FLOAT}
    wide = {"intermediate_data_type": kinds.FLOAT, "compute_data_type": kinds.FLOAT}
    graph = cudnn.pygraph(io_data_type=types[windows[0][2]], handle=handle, **wide)
    given = 3 if len(windows) == 5 else 6
    inputs = [graph.tensor(dim=[*n], stride=[*steps], data_type=types[kind]) for n, steps, kind in windows[:given]]
    *saved, q, k, v = inputs
    call = {"q": q, "k": k, "v": v, "attn_scale": scale, "use_causal_mask": causal}
    try:
        if saved:
            outputs = graph.sdpa_backward(dO=saved[0], o=saved[1], stats=saved[2], **call)
        else:
            outputs = graph.sdpa(generate_stats=True, **call)
        for output, (shape, steps, kind) in zip(outputs, windows[given:], strict=True):
            output.set_output(True).set_dim([*shape]).set_stride([*steps]).set_data_type(types[kind])
        graph.build([cudnn.heur_mode.A])
    except (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError):
        return None
    return graph, [*inputs, *outputs]
