"""For tests that run a script compiled and plain: its first lines, and comparing what it gives."""

import numpy as np

import minigrad as mg

PRELUDE = """
import argparse, collections, contextlib, dataclasses, enum, functools, io, itertools, math, random, threading, types
import warnings
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import minigrad as mg
from minigrad import nn
from minigrad.nn import functional as F
seen, x = [], mg.tensor([1.0, -2.0, 3.0])
random.seed(0), np.random.seed(0), mg.manual_seed(0)
arguments = lambda: (x,)
def training():
    model = nn.Linear(3, 2)
    return model, mg.optim.SGD(model.parameters(), lr=0.125, momentum=0.5)
def user_op(forward, infer=lambda x: x):
    return mg.register_op("mine", forward=forward, infer_meta=infer, backward=lambda ctx, g: g, replace=True)
class Scaled(nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        for name, value in attributes.items():
            setattr(self, name, value)
"""


def flat(x):
    """Every number, string and so on in a nest of lists."""
    if isinstance(x, mg.Tensor):
        return [str(x.meta), x.requires_grad, *np.ravel(x.tolist()).tolist()]
    if isinstance(x, (list, tuple)):
        return [item for part in x for item in flat(part)]
    return [x if isinstance(x, (int, float, str)) or x is None else type(x).__name__]


def assert_same(got, wanted, note=""):
    """Floats may be rounded differently."""
    assert [type(x) if type(x) is float else x for x in got] == [type(x) if type(x) is float else x for x in wanted], (
        note
    )
    got, wanted = ([x for x in items if type(x) is float] for items in (got, wanted))
    np.testing.assert_allclose(got, wanted, rtol=5e-4, atol=5e-5, err_msg=note)
