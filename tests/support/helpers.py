import contextlib
import dataclasses
import importlib
import json
import os
import resource
from pathlib import Path

import numpy as np
import pytest

import minigrad as mg
from minigrad.models import Transformer
from minigrad.training import recipe

EVERY_DEVICE = pytest.mark.devices("cpu", "cuda", "kl2", "kl3")
NOT_ON_XPU = pytest.mark.devices("cpu", "cuda")
ON_XPU = pytest.mark.devices("kl2", "kl3")
SLOW_ON_XPU = pytest.mark.devices("cpu", "cuda", slow=("kl2", "kl3"))  # emulating many calls takes time
TEXT = "the quick brown fox [/bold] jumps über \x1b the lazy 犬.\n" * 40
TINY = ["--preset", "micro", "--layers", "1", "--width", "32", "--hidden", "48", "--context", "16", "--lr", "0.01"]
TOLERANCE = {mg.float16: 2e-3, mg.bfloat16: 1.6e-2, mg.float32: 2e-5, mg.complex64: 2e-5}


def array(x):
    """A tensor's data in a NumPy type that holds it exactly and computes well."""
    if not isinstance(x, mg.Tensor):
        return np.asarray(x)
    wide = np.float64 if x.dtype.is_floating_point else np.complex128 if x.dtype.is_complex else None
    return x.numpy() if wide is None else x.numpy().astype(wide)


def assert_close(actual, expected, tolerance=None, note=""):
    """Shapes must match. Integers must be equal; floats get their dtype's tolerance."""
    got, wanted = array(actual), array(expected)
    assert got.shape == wanted.shape, note
    if got.dtype.kind in "biu":
        np.testing.assert_array_equal(got, wanted, err_msg=note)
    else:
        tolerance = TOLERANCE.get(actual.dtype, 1e-10) if tolerance is None else tolerance
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, err_msg=note)


def leaf(data, dtype=None):
    return mg.tensor(data, dtype=dtype, requires_grad=True)


def as_list(results):
    return list(results) if isinstance(results, (tuple, list)) else [results]


def gradients(function, inputs, upstream, mode):
    """The result of `function` and the gradient of each input, computed inside `mode`."""

    def both(upstream, *inputs):
        result = function(*inputs)
        return result.detach(), *mg.autograd.grad(result, inputs, upstream)

    return mode(both)(upstream, *inputs)


def reference_step(device, preset="micro", vocabulary=65, half=False, **changes):
    """The step, its model, and a batch."""
    sizes = dataclasses.replace(recipe.PRESETS[preset], **changes)
    with mg.device(device):
        model = Transformer(sizes.config(vocabulary))
        ids, targets = (mg.randint(vocabulary, (sizes.batch, sizes.context)) for _ in range(2))
    return recipe.make_step(model, recipe.make_optimizer(model, 1e-3), half), model, ids, targets


def metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


@contextlib.contextmanager
def room_for(size):
    """No file can grow beyond this, as on a disk that fills up."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def required(module):
    """Skips without the module, except where the checks must all run."""
    if os.environ.get("MINIGRAD_REQUIRE_PEERS"):
        return importlib.import_module(module)
    return pytest.importorskip(module, exc_type=ImportError)


ODD_NAMES = ["<q> and <k>", 'a|{b"', "</script>", "ends in \\", "\\N &amp; <!--", "{{data}}"]


def oddly_named():
    """A picture with each odd name on an input, on a result, on a module and so on a parameter."""
    layers = [mg.nn.Sequential(mg.nn.Linear(2 + i, 3 + i), mg.nn.Tanh()) for i in range(len(ODD_NAMES))]
    model = mg.nn.Sequential({f"module {name}": layer for name, layer in zip(ODD_NAMES, layers, strict=True)})
    inputs = [mg.ones(2, requires_grad=True) for _ in ODD_NAMES]
    y = model(mg.stack(inputs))
    return mg.viz.graph(y, names={"</script><b>": y} | dict(zip(ODD_NAMES, inputs, strict=True)))


def schedule_of(report):
    """Of a call that does not pause."""
    ((_, schedule, _),) = report._parts
    return schedule


def awkwardly_named():
    """Variables named as in C, as in the printer, or not in ASCII; and a line that ends in a backslash."""

    def function(int, größe, _):
        partial = (int * größe).sum(1, True)
        pack = int / partial
        # fmt: off
        return pack.exp() + \
            _
        # fmt: on

    return mg.compile(function).explain(*(mg.ones(8, 64) for _ in range(3)))
