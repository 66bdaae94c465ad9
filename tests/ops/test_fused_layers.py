"""fused_layer_norm, the weight-only ops and cached_attention, at the sizes where their kernels take different paths."""

import numpy as np
import pytest
from formulas import norm, quantized, softmax
from helpers import EVERY_DEVICE, NOT_ON_XPU, array, assert_close, required

import minigrad as mg
from minigrad.core.dispatch import apply
from minigrad.nn import functional as F


@EVERY_DEVICE
@pytest.mark.parametrize(("shape", "dtype"), [((2, 3, 40), mg.float32), ((2, 2500), mg.bfloat16)])
def test_fused_layer_norm_is_one_kernel(device, mode, shape, dtype):
    x, residual = (mg.randn(shape, dtype=dtype) + 3 for _ in range(2))
    weight, norm_bias, bias = (mg.randn(shape[-1], dtype=dtype) for _ in range(3))
    call = mode(lambda x, r: F.fused_layer_norm(x, weight, norm_bias, 1e-3, bias=bias, residual=r, residual_alpha=-0.5))
    call(x, residual)  # a compiled step first moves the weights to where it keeps them
    with mg.strict(), mg.profile() as counted:
        y, h = call(x, residual)
    assert counted.launches == 1 and y.dtype is h.dtype is dtype
    assert_close(h, array(x) + array(bias) - 0.5 * array(residual))
    assert_close(y, norm(array(h), array(weight), array(norm_bias), centre=True))


@pytest.mark.parametrize("used", [(0, 1), (0,), (1,)])
def test_fused_layer_norm_matches_pytorch(device, used):
    torch, random = required("torch"), np.random.default_rng(0)
    data = [random.normal(size=shape).astype(np.float32) for shape in ((3, 8), (8,), (8,), (8,), (3, 8), (2, 3, 8))]

    def by_torch(x, weight, norm_bias, *, bias, residual, residual_alpha):
        h = x + bias + residual_alpha * residual
        return torch.nn.functional.layer_norm(h, (8,), weight, norm_bias), h

    def run(library, function):
        x, weight, norm_bias, bias, residual, g = leaves = [library.tensor(a, requires_grad=True) for a in data]
        results = function(x, weight, norm_bias, bias=bias, residual=residual, residual_alpha=0.7)
        sum((results[i] * g[i].detach()).sum() for i in used).backward()
        return [*results, *(leaf.grad for leaf in leaves)]

    for ours, theirs in zip(run(mg, F.fused_layer_norm), run(torch, by_torch), strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert_close(ours, theirs.detach().numpy())


def test_quantizing_rounds_half_away_from_zero_and_keeps_zeros(device, mode):
    w = mg.tensor([[127, 0.5, -0.5, 2.5, -1.5, 0.49999997], [0] * 6])
    q, scale = mode(F.weight_quantize)(w)
    assert (q.dtype, q.tolist(), scale.tolist()) == (mg.int8, [[127, 1, -1, 3, -2, 0], [0] * 6], [1, 0])
    q, scale = mode(lambda w: F.weight_quantize(w, 4))(mg.tensor([[-14.0, 5, 1, 14, -3], [0] * 5]))
    assert (q.dtype, q.tolist(), scale.tolist()) == (mg.uint8, [[0x79, 0xE3, 0x01], [0] * 3], [2, 0])
    assert F.weight_only_linear(mg.ones(5), q, scale).tolist() == [4, 0]


def test_a_weight_that_is_not_finite_spoils_only_its_channel(device):
    q, scale = F.weight_quantize(mg.tensor([[1, np.nan], [np.inf, 1], [127, -27]]))
    np.testing.assert_array_equal(F.weight_only_linear(mg.ones(2), q, scale).numpy(), [np.nan, np.nan, 100])


@EVERY_DEVICE
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("outputs", "inputs", "group_size"), [(70, 96, None), (133, 96, 32), (9, 15, 3), (3, 7, None)])
def test_weight_only_linear_is_one_kernel_that_reads_the_small_weights(device, bits, outputs, inputs, group_size):
    w, bias = mg.randn(outputs, inputs), mg.randn(outputs)
    q, scale = F.weight_quantize(w, bits, group_size)
    assert q.meta.nbytes == outputs * -(-inputs * bits // 8)
    for rows in ((), (3,), (2, 7)):
        x = mg.randn(*rows, inputs)
        with mg.strict(), mg.profile() as counted:
            y = F.weight_only_linear(x, q, scale, bias, bits=bits, group_size=group_size)
        assert counted.launches == 1
        assert_close(y, array(x) @ quantized(w.numpy(), bits, group_size).T + array(bias))
    wide = mg.randn(300, 512)
    q, scale, x = *F.weight_quantize(wide, bits), mg.randn(512)
    with mg.profile() as counted:
        F.weight_only_linear(x, q, scale)
    assert device.type == "xpu" or counted.bytes_moved < 1.1 * q.meta.nbytes


@pytest.mark.parametrize(("bits", "dtype"), [(8, mg.float32), (4, mg.bfloat16)])
def test_weight_only_linear_matches_pytorch_on_the_rounded_weights(device, mode, bits, dtype):
    torch, w = required("torch"), mg.randn(20, 32) / 4
    x, bias = (mg.randn(shape, dtype=dtype, requires_grad=True) for shape in ((70, 32), (20,)))
    g, (q, scale) = mg.randn(70, 20, dtype=dtype), F.weight_quantize(w, bits, 16)

    def both(x, bias):
        y = F.weight_only_linear(x, q, scale, bias)
        return y.detach(), *mg.autograd.grad(y, (x, bias), g)

    leaves = [torch.tensor(array(each), requires_grad=True) for each in (x, bias)]
    y = torch.nn.functional.linear(leaves[0], torch.tensor(quantized(w.numpy(), bits, 16)), leaves[1])
    expected = y.detach(), *torch.autograd.grad(y, leaves, torch.tensor(array(g)))
    for ours, theirs in zip(mode(both)(x, bias), expected, strict=True):
        assert ours.dtype is dtype
        assert_close(ours, theirs.numpy())


@NOT_ON_XPU
@pytest.mark.parametrize(("width", "dtype"), [(64, mg.float32), (24, mg.bfloat16)])
def test_cached_attention_reads_nothing_beyond_each_position(device, mode, width, dtype):
    positions = np.array([[0, 63, 64], [299, -1, 130]])
    q, k, v = mg.randn(2, 3, 6, width, dtype=dtype), *(mg.randn(320, 2, 2, width, dtype=dtype) for _ in range(2))
    k[300:], v[300:] = np.nan, np.nan
    attend = mode(lambda q, k, v, at: apply("cached_attention", q, k.transpose(0, 1), v.transpose(0, 1), at, scale=0.3))
    found = attend(q, k, v, mg.tensor(positions))
    for batch, token, head in np.ndindex(2, 3, 6):
        keys, values = (array(x)[: positions[batch, token] + 1, batch, head // 3] for x in (k, v))
        weights = softmax(0.3 * keys @ array(q)[batch, token, head]) if len(keys) else np.zeros(0)
        assert_close(found[batch, token, head], weights @ values)


@NOT_ON_XPU
def test_rows_of_state_are_replaced_in_place_and_a_bad_index_changes_nothing(device):
    table, snapshots = mg.zeros(1000, 64), []

    @mg.compile
    def put(at, rows):
        table[at] = rows
        return table[:3].sum(1)

    for i in range(3):
        snapshots.append(table.clone())
        with mg.profile() as counted:
            sums = put(mg.tensor([i, -1]), mg.full((2, 64), i + 1.0))
        assert counted.bytes_moved < table.meta.nbytes / 20
    assert sums.tolist() == [64, 128, 192] and [x.sum().item() for x in snapshots] == [0, 128, 320]
    with pytest.raises(IndexError):
        put(mg.tensor([1, 1000]), mg.full((2, 64), 9.0)).tolist()
    assert table.sum().item() == 64 * (1 + 2 + 3 + 3)


@NOT_ON_XPU
def test_rows_are_not_replaced_in_place_while_the_old_ones_are_wanted(device):
    table, weight = mg.arange(12.0).view(4, 3).clone(), mg.ones(3, 3)

    @mg.compile
    def rotate(at):
        old = table.clone()
        table[at] = table[:2]
        return old * (table @ weight)

    expected = array(table)
    for _ in range(3):
        old, expected = expected, expected[[0, 0, 1, 3]]
        assert_close(rotate(mg.tensor([1, 2])), old * (expected @ array(weight)))
        assert_close(table, expected)
