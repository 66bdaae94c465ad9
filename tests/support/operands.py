"""Seeded random operands that lie in memory in awkward ways, for the hand-written kernels."""

import numpy as np
from helpers import array

import minigrad as mg

FLOATS = (mg.float32, mg.bfloat16, mg.float16, mg.float64)
INTEGERS = (mg.int64, mg.int32, mg.int8, mg.uint8)
LAYOUTS = ("contiguous", "transposed", "misaligned", "padded", "gaps", "flipped", "stride 0")


def pick(random, choices):
    return choices[random.integers(len(choices))]


def draw(random, shape, dtype):
    if dtype.is_complex:
        return random.normal(size=shape) + 1j * random.normal(size=shape)
    if dtype.is_floating_point:
        return random.normal(size=shape)
    limits = np.iinfo(dtype.numpy)
    return random.integers(limits.min, limits.max, shape, dtype.numpy, endpoint=True)


class Operand:
    """Calling it gives a view of what is stored, so a compiled function sees the strides too. `values` is that
    view in NumPy; with stride 0, it repeats some of the data and drops the rest.
    """

    def __init__(self, random, data, dtype, layout=None):
        data = np.asarray(draw(random, data, dtype) if isinstance(data, tuple) else data)
        shape, layout = data.shape, (layout or pick(random, LAYOUTS)) if data.ndim else "contiguous"
        order, axis = random.permutation(data.ndim).tolist(), int(random.integers(max(data.ndim, 1)))
        before, after = {"misaligned": (1, 2), "padded": (16, 16)}.get(layout, (0, 0))
        stored, self.view = {
            "contiguous": lambda: (data, lambda x: x),
            "transposed": lambda: (data.transpose(order), lambda x: x.permute(np.argsort(order).tolist())),
            "gaps": lambda: (np.stack([data[::-1], data], -1), lambda x: x[..., 1]),
            "flipped": lambda: (np.flip(data, axis), lambda x: x.flip(axis)),
            "stride 0": lambda: (data[(slice(None),) * axis + (slice(1),)], lambda x: x.expand(shape)),
        }.get(
            layout,
            lambda: (
                np.pad(data, [(0, 0)] * (data.ndim - 1) + [(before, after)], constant_values=1),
                lambda x: x[..., before : before + shape[-1]],
            ),
        )()
        self.stored, self.layout = mg.tensor(stored, dtype), layout
        with np.errstate(all="ignore"):
            self.values = array(self())

    def __call__(self):
        return self.view(self.stored)

    def __repr__(self):
        return f"{self.layout} {self().meta}"


def by_reference(function):
    """What the four ops' decompositions and array code give, without their kernels."""
    grads = ("rope_grad", "rope_table_grad", "clip_grad", "partial_concat_grad", "topk_grad")
    with mg.disable_kernels("rope", "clip", "partial_concat", "topk", *grads):
        return function()


def assert_same(actual, expected, note=""):
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(array(actual), array(expected), err_msg=str(note), strict=False)
    assert actual.shape == np.shape(expected), note


def assert_exact(calls, way, dtype):
    """For ops that round nothing: each call's `run` equals its `formula` and the op's decomposition."""

    def run():
        return [call.run() for call in calls]

    for call, found, decomposed in zip(calls, way(run)(), by_reference(run), strict=True):
        for y, exact, other in zip(found, call.formula(), decomposed, strict=True):
            assert y.dtype is dtype
            assert_same(y, exact, call)
            assert_same(y, other, call)


def launched(function):
    """How often `function` launches each kernel."""
    with mg.profile() as p:
        function()
    return {name: row.launches for name, row in p.kernels.items()}
