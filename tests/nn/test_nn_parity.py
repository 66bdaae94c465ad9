"""Each layer and loss beside PyTorch's, with the same weights: results, gradients and state."""

import inspect
import math
import warnings

import numpy as np
import pytest
from helpers import NOT_ON_XPU, array, as_list, assert_close, required

import minigrad as mg
from minigrad import nn
from minigrad.nn import functional as F

torch = required("torch")


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def uniform(*shape):
    return np.random.default_rng(shape).uniform(0.05, 0.95, size=shape).astype(np.float32)


def twins(build):
    """`build(lib)` in both libraries, with the same random weights."""
    ours, theirs = build(mg), build(torch)
    with torch.no_grad():
        for i, p in enumerate(theirs.parameters()):
            p.copy_(torch.tensor(np.random.default_rng(i).normal(0, 0.5, p.shape)))
    ours.load_state_dict({name: mg.tensor(x.numpy()) for name, x in theirs.state_dict().items()})
    assert [*ours.state_dict()] == [*theirs.state_dict()]
    assert [*dict(ours.named_parameters())] == [*dict(theirs.named_parameters())]
    return ours, theirs


def compare(ours, theirs, *arrays, mode=lambda function: function, tolerance=None, **options):
    """An array given twice is one tensor. Those given by name get no gradient. Nothing may fall back to the CPU."""

    def run(lib, module, args, kwargs):
        outputs = [y for y in as_list(module(*args, **kwargs)) if y is not None]
        upstream = [(lib.arange(y.numel()) % 7 - 2.5).reshape(y.shape).to(y.dtype) for y in outputs]
        leaves = [*{id(x): x for x in args if x.requires_grad}.values(), *module.parameters()]
        return *(y.detach() for y in outputs), *lib.autograd.grad(outputs, leaves, upstream)

    def given(lib):
        made = {id(x): lib.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays}
        named = {name: lib.tensor(x) if isinstance(x, np.ndarray) else x for name, x in options.items()}
        return [made[id(x)] for x in arrays], named

    with mg.strict():
        got = [*mode(run)(mg, ours, *given(mg)), *ours.buffers()]
    with warnings.catch_warnings(action="ignore"):
        expected = [*run(torch, theirs, *given(torch)), *theirs.buffers()]
    for i, (x, y) in enumerate(zip(got, expected, strict=True)):
        assert f"torch.{x.dtype}" == str(y.dtype)
        assert_close(x, y.numpy(), tolerance, note=f"result {i}")


def layer(name, *args, **kwargs):
    def build(lib):
        named = {key: lib.tensor(x) if isinstance(x, np.ndarray) else x for key, x in kwargs.items()}
        return getattr(lib.nn, name)(*args, **named)

    build.__name__ = name
    return build


# Activations and losses

EDGES = np.array([-math.inf, -100, -20, -3, -1, -0.3, 0, 1e-6, 0.5, 1, 2, 3, 6, 21, 100, math.inf], np.float32)
ACTIVATIONS = [
    *map(layer, ("SELU", "ReLU6", "Mish", "Hardtanh", "Hardswish", "Hardsigmoid", "LogSigmoid", "Softplus")),
    *(layer("LeakyReLU", 0.2), layer("ELU", 0.7), layer("Hardtanh", -3.0, 0.5), layer("Softplus", 2.0, 1.0)),
]


@pytest.mark.parametrize("build", ACTIVATIONS)
def test_activations_at_kinks_and_extremes(device, build):
    ours, theirs = twins(build)
    compare(ours, theirs, EDGES)
    assert ours(mg.tensor(math.nan)).isnan().item()


@pytest.mark.parametrize("build", ACTIVATIONS)
def test_activations_in_halves_and_in_place(build):
    module, x = build(mg), mg.tensor(normal(40) * 3, mg.bfloat16)
    expected = module(x.float()).bfloat16()
    module.inplace = in_place = hasattr(module, "inplace")
    y = module(x)
    assert (y.dtype, y.tolist(), y is x) == (mg.bfloat16, expected.tolist(), in_place)


def test_second_derivatives_at_zero():
    x = mg.zeros((), requires_grad=True)
    for function, expected in [
        (F.softplus, 0.25),
        (F.logsigmoid, -0.25),
        (F.mish, 0.64),
        (lambda x: F.binary_cross_entropy_with_logits(x, mg.tensor(0.3)), 0.25),
        (lambda x: F.binary_cross_entropy(x + 0.5, mg.tensor(1.0)), 4),
    ]:
        (slope,) = mg.autograd.grad(function(x), x, create_graph=True)
        assert mg.autograd.grad(slope, x)[0].item() == pytest.approx(expected, rel=1e-5)


def floats(*values):
    return np.array(values, np.float32)


PAIR = floats([0, 0.5, -1, 2], [3, -0.25, 1, 0.1]), floats([0, 0, 0, 0], [-1, 0, 0.5, 0.2])
WITH_ZERO_ROW = normal(3, 4) * floats([1], [0], [1])
LAYERS = [
    (layer("PReLU"), floats(-2, 0, 3)),
    (layer("PReLU", 3), normal(2, 3, 2)),
    (layer("GLU", 1), normal(2, 4, 3)),
    (layer("LogSoftmax", 1), normal(2, 3)),
    (layer("Unflatten", 1, (2, -1)), normal(2, 6)),
    (layer("Identity", 3, unused=True), normal(2)),
    (layer("Embedding", 4, 2, -1), np.array([3, 0, 0])),
    (layer("GroupNorm", 2, 4), normal(2, 4, 3)),
    (layer("GroupNorm", 1, 3, affine=False), normal(2, 3)),
    (layer("CosineSimilarity", eps=1e-2), WITH_ZERO_ROW, normal(1, 4)),
    (layer("CosineSimilarity", -1), normal(2, 1), normal(2, 3)),
    (layer("MSELoss", reduction="sum"), *PAIR),
    (layer("L1Loss"), *PAIR),
    (layer("SmoothL1Loss", beta=0.5, reduction="none"), *PAIR),
    (layer("SmoothL1Loss", beta=0.0), *PAIR),
    (layer("HuberLoss", "sum", 2.0), *PAIR),
    (layer("BCELoss", weight=uniform(3)), uniform(2, 3), uniform(3, 2).T),
    (layer("BCEWithLogitsLoss", weight=uniform(2, 1), pos_weight=floats(1, 2, 3)), normal(2, 3), uniform(2, 3)),
    (layer("BCEWithLogitsLoss", reduction="none"), floats(-1e4, -90, 0, 90, 1e4), floats(1, 0, 1, 1, 0)),
    (layer("KLDivLoss", reduction="batchmean"), normal(2, 3), uniform(2, 3)),
    (layer("KLDivLoss", log_target=True), normal(2, 3), normal(3)),
    (layer("NLLLoss"), normal(3), np.array(2)),
    (layer("NLLLoss", weight=uniform(3), ignore_index=1), normal(2, 3, 2), np.array([[0, 1], [2, 2]])),
    (layer("NLLLoss", reduction="none"), floats([-math.inf, 0], [-1, -2]), np.array([-100, 1])),
    (layer("NLLLoss", weight=uniform(3)), normal(2, 3), np.array([-100, -100])),
]


@pytest.mark.parametrize("case", LAYERS, ids=lambda case: case[0].__name__)
def test_layers_and_losses(device, case):
    compare(*twins(case[0]), *case[1:])


def test_losses_of_certain_probabilities(device):
    sure, target = floats(0, 0, 1, 1, 1e-20), floats(0, 1, 0, 1, 1)
    compare(*twins(layer("BCELoss", reduction="none")), sure, target=target)
    compare(*twins(layer("KLDivLoss", reduction="none")), normal(5), target=sure)


def test_logits_for_probabilities_fail_when_compiled_too():
    loss, ones = mg.compile(F.binary_cross_entropy), mg.ones(2)
    assert loss(ones / 2, ones).item() == pytest.approx(math.log(2))
    with pytest.raises(IndexError):
        loss(ones * 2, ones)


@pytest.mark.parametrize("p", [1, 2, 3.5, math.inf])
def test_normalize(device, p):
    def build(lib):
        module = lib.nn.Module()
        module.forward = lambda x: lib.nn.functional.normalize(x, p, eps=1e-3)
        return module

    compare(*twins(build), WITH_ZERO_ROW)


def test_losses_are_float32_under_autocast(device):
    x, t = (mg.tensor(values, mg.bfloat16) for values in (uniform(2, 3), uniform(3, 2).T))
    names = "mse_loss l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy binary_cross_entropy_with_logits"
    losses = [getattr(F, name) for name in (*names.split(), "cosine_similarity")]
    for loss in (*losses, lambda x, t: F.nll_loss(x, t.argmax(1))):
        with mg.autocast(device, mg.bfloat16):
            got = loss(x, t)
        assert (got.dtype, loss(x, t).dtype) == (mg.float32, mg.bfloat16)
        assert_close(got, loss(x.float(), t.float()), 1e-6)


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None, "affine": False}, {"track_running_stats": False, "eps": 0.1}], ids=str
)
def test_batch_norm(device, options):
    ours, theirs = twins(layer("BatchNorm1d", 3, **options))
    compare(ours, theirs, normal(4, 3) + 5)
    compare(ours, theirs, normal(2, 3, 2))
    compare(ours.eval(), theirs.eval(), normal(2, 3))


@NOT_ON_XPU
def test_batch_norm_compiled(device):
    ours, theirs = twins(layer("BatchNorm1d", 3, momentum=None))
    compiled = mg.compile(ours)
    for i, x in enumerate(normal(4, 5, 3)):
        with mg.no_grad(), torch.no_grad():
            assert_close(compiled.train(i < 3)(mg.tensor(x)), theirs.train(i < 3)(torch.tensor(x)).numpy())
    assert (compiled.compilations, ours.num_batches_tracked.item()) == (2, 3)


# Attention: batches of 2, 2 heads, 3 queries and 4 keys, each of 4 features

X, MEMORY, VALUES = normal(3, 2, 4), normal(4, 2, 4), uniform(4, 2, 4)
CAUSAL = np.triu(np.ones((3, 3), bool), 1)
PADDING = np.array([[0, 0, 0, 1], [0, 1, 0, 1]], bool)
UNBATCHED = normal(3, 4)
ATTENTION = {
    "self": ({}, (X, X, X), {}),
    "causal": ({"bias": False}, (X, X, X), {"attn_mask": CAUSAL, "is_causal": True}),
    "causal, padded": ({}, (X, X, X), {"attn_mask": CAUSAL, "is_causal": True, "key_padding_mask": PADDING[:, :3]}),
    "cross": ({}, (X, MEMORY, MEMORY), {"key_padding_mask": PADDING, "attn_mask": normal(4, 3, 4)}),
    "three inputs": ({}, (X, MEMORY, VALUES), {"key_padding_mask": normal(2, 4), "average_attn_weights": False}),
    "other widths": (
        {"kdim": 3, "vdim": 5, "batch_first": True},
        (normal(2, 3, 4), normal(2, 4, 3), normal(2, 4, 5)),
        {"attn_mask": (normal(4, 3, 4) > 0.5) & (np.arange(4) > 0)},
    ),
    "added keys": ({"add_bias_kv": True, "add_zero_attn": True}, (X, MEMORY, MEMORY), {"key_padding_mask": PADDING}),
    "added keys, causal": (
        {"add_bias_kv": True, "add_zero_attn": True},
        (X,) * 3,
        {"attn_mask": CAUSAL, "is_causal": True},
    ),
    "unbatched": ({}, (UNBATCHED,) * 3, {"key_padding_mask": PADDING[1, :3], "attn_mask": normal(2, 3, 3)}),
    "unbatched, batch first": ({"batch_first": True}, (UNBATCHED,) * 3, {"average_attn_weights": False}),
}


@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("name", ATTENTION)
def test_multihead_attention(device, name, need_weights):
    settings, inputs, options = ATTENTION[name]
    compare(*twins(layer("MultiheadAttention", 4, 2, **settings)), *inputs, need_weights=need_weights, **options)


def test_causal_self_attention_is_one_projection_and_no_mask():
    module, x, mask = nn.MultiheadAttention(4, 2), mg.tensor(X), mg.tensor(CAUSAL)
    y, _ = module(x, x, x, attn_mask=mask, is_causal=True, need_weights=False)
    nodes = [y.grad_fn]
    for node in nodes:
        nodes += [edge.node for edge in node.edges if edge and edge.node.op and edge.node not in nodes]
    (attention,) = {node for node in nodes if node.op.name == "attention"}
    assert (attention.attrs["causal"], attention.input_metas[3]) == (True, None)
    assert len({node for node in nodes if node.op.name == "linear"}) == 2
    for need_weights in (True, False):  # the flag needs no mask beside it
        assert_close(module(x, x, x, is_causal=True, need_weights=need_weights)[0], y)


def test_attention_dropout():
    module, x = nn.MultiheadAttention(4, 1, dropout=0.5), mg.randn(20, 4)
    (_, dropped), (noisy, _) = module(x, x, x), module(x, x, x, need_weights=False)
    clean, weights = module.eval()(x, x, x)
    assert_close(dropped, mg.where(dropped == 0, 0, weights * 2))
    assert 0.4 < array(dropped == 0).mean() < 0.6
    assert np.abs(array(noisy - clean)).max() > 0.01
    assert_close(module(x, x, x, need_weights=False)[0], clean)


def encoder(count, norm=False, **options):
    def build(lib):
        activation = {"activation": lib.nn.PReLU()} if options.get("activation") == "module" else {}
        one = lib.nn.TransformerEncoderLayer(4, 2, 6, 0.0, **options | activation)
        return lib.nn.TransformerEncoder(one, count, lib.nn.LayerNorm(4) if norm else None, False)

    return build


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (encoder(2, layer_norm_eps=0.1), {"src_key_padding_mask": PADDING[:, :3]}),
        (encoder(1, True, norm_first=True, activation="gelu", bias=False), {"mask": CAUSAL, "is_causal": True}),
        (encoder(1, batch_first=True, activation="module"), {"mask": normal(2, 2)}),
    ],
)
def test_encoder(device, build, options):
    compare(*twins(build), X, tolerance=1e-4, **options)


AT_THE_END, INSIDE = np.array([[0, 0, 0, 1], [0, 0, 1, 1]], bool), PADDING
INFERENCE = {  # the layer's settings, the encoder's, the call's, and whether PyTorch gives zeros at the padding
    "plain": ({}, {}, {}, True),
    "gelu": ({"activation": "gelu"}, {}, {}, True),
    "a float mask": ({}, {}, {"src_key_padding_mask": AT_THE_END * np.float32(-2)}, True),
    "padding inside": ({}, {}, {"src_key_padding_mask": INSIDE}, False),
    "padding inside, unchecked": ({}, {"mask_check": False}, {"src_key_padding_mask": INSIDE}, True),
    "not nested": ({}, {"enable_nested_tensor": False}, {}, False),
    "two masks": ({}, {}, {"mask": np.triu(np.ones((4, 4), bool), 1)}, False),
    "norm first": ({"norm_first": True}, {}, {}, False),
    "no bias": ({"bias": False}, {}, {}, False),
    "odd heads": ({"nhead": 1}, {}, {}, False),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", INFERENCE)
def test_encoder_at_padded_positions(device, mode, name):
    """A mean over the positions, as classifiers take it, sees what they hold."""
    of_layer, of_encoder, of_call, zeros = INFERENCE[name]
    masks = {"src_key_padding_mask": AT_THE_END} | of_call

    def build(lib):
        one = lib.nn.TransformerEncoderLayer(4, **{"nhead": 2} | of_layer, dim_feedforward=6, batch_first=True)
        return lib.nn.TransformerEncoder(one, 1, **of_encoder).eval()

    def outputs(lib, module, grad):
        with lib.set_grad_enabled(grad):
            return module(lib.tensor(normal(2, 4, 4)), **{key: lib.tensor(x) for key, x in masks.items()}).detach()

    ours, theirs = twins(build)
    for grad in (False, True):
        expected = outputs(torch, theirs, grad).numpy()
        assert expected[0, 3].any() != (zeros and not grad)
        assert_close(outputs(mg, mode(ours), grad), expected, 1e-4)


@NOT_ON_XPU
def test_encoder_compiled(device):
    compare(*twins(encoder(1)), X, mode=mg.compile, tolerance=1e-4, src_key_padding_mask=PADDING[:, :3])


@NOT_ON_XPU
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("norm_first", [False, True])
def test_transformer(device, norm_first):
    mask = nn.Transformer.generate_square_subsequent_mask(3)
    assert_close(mask, torch.nn.Transformer.generate_square_subsequent_mask(3).numpy())
    masks = {"tgt_mask": mask.numpy(), "src_mask": normal(4, 4), "memory_mask": normal(3, 4)}
    paddings = {
        "src_key_padding_mask": PADDING,
        "memory_key_padding_mask": PADDING,
        "tgt_key_padding_mask": X[..., 0].T,
    }
    modules = twins(layer("Transformer", 4, 2, 1, 2, 6, 0.0, norm_first=norm_first))
    compare(*modules, MEMORY, X, tolerance=1e-4, **masks, **paddings)


# Initial values, utilities and signatures


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("trunc_normal_", (0.5, 2.0, -1.0, 1.5)),
        ("trunc_normal_", (0.0, 0.02)),
        ("trunc_normal_", (0.0, 1.0, 2.0, 4.0)),
        ("trunc_normal_", (0.0, 1.0, 5.0, 6.0)),
        ("trunc_normal_", (1.0, 0.5, -9.1, -9.0)),
        ("xavier_uniform_", (2.0,)),
        ("xavier_normal_", ()),
        ("kaiming_uniform_", (math.sqrt(5),)),
        ("kaiming_normal_", (0, "fan_out", "tanh")),
    ],
)
@pytest.mark.filterwarnings("ignore:mean is more than 2 std")
def test_initial_distributions(name, args):
    """The largest gap between the two samples' distribution functions is that of chance."""
    if torch.__version__ < "2.13" and args[2:] in ((5.0, 6.0), (-9.1, -9.0)):
        pytest.skip("an older PyTorch is itself inexact so far out in a tail")
    torch.manual_seed(0)
    ours, theirs = (getattr(lib.nn.init, name)(lib.empty(50, 200, 2), *args).numpy().ravel() for lib in (mg, torch))
    assert np.abs(np.searchsorted(np.sort(ours), np.sort(theirs)) - np.arange(ours.size)).max() < 0.02 * ours.size


def test_trunc_normal_refuses_a_range_with_no_chance():
    with pytest.raises(ValueError, match="more than 37 deviations"):
        nn.init.trunc_normal_(mg.empty(3), 0.0, 0.02, 1.0, 2.0)


def test_layers_start_with_pytorchs_spread():
    torch.manual_seed(0)
    for build in (
        layer("MultiheadAttention", 96, 2, add_bias_kv=True),
        layer("MultiheadAttention", 96, 2, kdim=8),
        layer("Transformer", 96, 2, 1, 1, 200, batch_first=True),
        *(layer("BatchNorm1d", 2), layer("GroupNorm", 1, 2), layer("RMSNorm", 2), layer("PReLU", 2)),
    ):
        for (name, x), y in zip(build(mg).state_dict().items(), build(torch).state_dict().values(), strict=True):
            assert np.linalg.norm(array(x)) == pytest.approx(np.linalg.norm(y.numpy()), rel=0.25), name


@pytest.mark.parametrize("options", [(), (True, -1.0, "left")])
def test_pad_sequence(device, options):
    rows = [normal(2, 2), normal(3, 2), normal(0, 2)]
    ours, theirs = (lib.nn.utils.rnn.pad_sequence([*map(lib.tensor, rows)], *options) for lib in (mg, torch))
    assert_close(ours, theirs.numpy())


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the signatures are those of PyTorch 2.13")
def test_arguments_have_pytorchs_names_order_and_defaults():
    left_out = {"size_average", "reduce", "_stacklevel", "out", "min_value", "max_value", "kwargs"}
    differing = []

    def arguments(function, positional):
        found = inspect.signature(function).parameters.values()
        return [
            (x.name, x.default.__name__ if callable(x.default) else x.default)
            for x in found
            if x.name not in left_out and x.kind != x.VAR_POSITIONAL and not (positional and x.kind == x.KEYWORD_ONLY)
        ]

    def check(name, ours, theirs):
        if inspect.isfunction(theirs):  # those written in C have no signature
            leading = arguments(ours, True)
            known = arguments(theirs, False)
            if leading != known[: len(leading)] or not all(x in known for x in arguments(ours, False)):
                differing.append(name)

    for ours, theirs in [
        (nn, torch.nn),
        (F, torch.nn.functional),
        (nn.init, torch.nn.init),
        (nn.utils, torch.nn.utils),
    ]:
        for name in ours.__all__:
            a, b = getattr(ours, name), getattr(theirs, name, None)
            if isinstance(a, type) and isinstance(b, type) and issubclass(a, nn.Module):
                check(name, a.__init__, b.__init__)
                check(f"{name}.forward", a.forward, b.forward)
            else:
                check(name, a, b)
    assert differing == []
