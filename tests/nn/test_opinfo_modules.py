"""PyTorch's own samples, for every module that minigrad has: outputs, gradients and buffers, in each mode."""

import functools
import random
import re

import pytest
from opinfo import Sample, assert_agree, assert_agree_compiled, converted, is_module, mapped, pytorch, to_ours

import minigrad as mg

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

CONTAINERS = {"Module", "ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"}
CLASSES = {name: x for name in mg.nn.__all__ if isinstance(x := getattr(mg.nn, name), type)}
NAMES = [name for name, x in CLASSES.items() if issubclass(x, mg.nn.Module)]
NAMES = [name for name in NAMES if name not in {*CONTAINERS, "WeightOnlyLinear"}]
# PyTorch has no samples for these. Each has a constructor's arguments, and the shapes of its inputs.
OUR_SAMPLES = {
    "CosineSimilarity": ((0, 1e-3), [(3, 4), (3, 1)]),
    "Dropout": ((0.0,), [(3, 4)]),
    "Flatten": ((1, 2), [(2, 3, 4, 5)]),
    "Hardsigmoid": ((), [(5, 7)]),
    "Identity": ((7,), [(3,)]),
    "TransformerDecoder": (("a layer", 2), [(3, 2, 8), (5, 2, 8)]),
    "Unflatten": ((-1, (2, -1)), [(3, 8)]),
}


@functools.cache
def database():
    pytorch()
    from torch.testing._internal.common_modules import module_db

    return {info.module_cls.__name__: info for info in module_db if info.module_cls.__module__.startswith("torch.nn.")}


def inputs_of(name, dtype, training):
    """The arguments of the constructor, and those of the call."""
    torch = pytorch()
    if name in OUR_SAMPLES:
        args, shapes = OUR_SAMPLES[name]
        args = [torch.nn.TransformerDecoderLayer(8, 2, 16) if x == "a layer" else x for x in args]
        return [((args, {}), ([torch.randn(shape, dtype=dtype).mul(3).requires_grad_() for shape in shapes], {}))]
    info = database()[name]
    found = info.module_inputs_func(info, device="cpu", dtype=dtype, requires_grad=True, training=training)
    return [[(part.args, part.kwargs) for part in (x.constructor_input, x.forward_input)] for x in found]


def built(name, args, kwargs):
    """PyTorch's module, with its constructor's arguments for minigrad to build one from."""
    module = getattr(pytorch().nn, name)(*args, **kwargs)
    module.arguments = args, kwargs
    for part in filter(is_module, (*args, *kwargs.values())):
        if hasattr(part, "normalized_shape"):
            part.arguments = (part.normalized_shape, part.eps), {}
        else:
            attention, linear = part.self_attn, part.linear1
            sizes = attention.embed_dim, attention.num_heads, linear.out_features, 0.0, part.activation, part.norm1.eps
            part.arguments = (*sizes, attention.batch_first, part.norm_first, linear.bias is not None), {}
    return module


def call(library, module, *args, grad, **kwargs):
    for part in module.modules():  # the two libraries would drop other elements
        if isinstance(part, library.nn.Dropout):
            part.p = 0.0
        elif isinstance(part, library.nn.MultiheadAttention):
            part.dropout = 0.0
    with library.set_grad_enabled(grad):
        args = converted(lambda x: x.clone() if isinstance(x, library.Tensor) else x, args)  # for `inplace=True`
        return module(*args, **kwargs), [*module.buffers()]


def samples_of(name, *, shuffled=False, most=None):
    """In training, in evaluation, and in evaluation without gradients, where PyTorch takes its shortcuts."""
    torch = pytorch()
    torch.manual_seed(0)
    inputs = [
        (dtype, training, grad, *x)
        for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16)
        for training, grad in ((True, True), (False, True), (False, False))
        for x in inputs_of(name, dtype, training)
    ]
    if shuffled:
        random.Random(0).shuffle(inputs)
    for dtype, training, grad, constructor, (args, kwargs) in inputs[:most]:
        module = built(name, *constructor).to(dtype).train(training)
        for parameter in module.parameters():  # away from the zeros and ones that hide a mix-up
            parameter.data += torch.randn_like(parameter) / 8
        rough = name.startswith("Transformer") and dtype.itemsize == 2  # a rounding can flip a ReLU, and its gradient
        sample = Sample(name, call, (module, *args), {**kwargs, "grad": grad}, backward=not rough)
        if sample.expected is not None:
            yield sample


@pytest.mark.parametrize("name", NAMES)
def test_eager(device, name):
    assert_agree(
        samples_of(name, shuffled=True, most=8 if device.type == "xpu" else 60 if "Transformer" in name else 200)
    )


@pytest.mark.parametrize("name", NAMES)
def test_compiled(device, name):
    assert_agree_compiled(samples_of(name, shuffled=True), 1 if name.startswith("Transformer") else 3)


# Where PyTorch refuses and minigrad has an answer: eps=0, an empty batch's weights in another dtype, delta=1+0j.
ACCEPTED = re.compile(r"BatchNorm1d .*'eps': 0.0|NLLLoss .*float16|HuberLoss .*j\)")


def test_what_pytorch_refuses_is_refused():
    refused = 0
    for name, info in database().items():
        make = name in NAMES and info.module_error_inputs_func
        for error in make(info, "cpu", pytorch().float32, False, True) if make else ():
            made, given = error.module_error_input.constructor_input, error.module_error_input.forward_input
            if not ACCEPTED.search(f"{name} {made.kwargs}"):
                with pytest.raises((TypeError, ValueError, IndexError)):
                    module = getattr(mg.nn, name)(*mapped(to_ours, made.args), **mapped(to_ours, made.kwargs))
                    if given is not None:
                        module(*mapped(to_ours, given.args), **mapped(to_ours, given.kwargs))
                refused += 1
    assert refused
