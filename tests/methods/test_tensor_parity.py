"""PyTorch's tensor functions, one expression at a time: the same values, dtypes and gradients in both libraries.

An expression sees the library as `mg`, and the inputs below. A line with ";" runs its statements first.
"""

import re

import numpy as np
import pytest
from helpers import NOT_ON_XPU, assert_close, required

import minigrad as mg

torch = required("torch")

_random = np.random.default_rng(0)
SHAPES = {"x": (3, 4), "y": (3, 4), "b": (2, 3, 4), "m": (4, 4), "v": (4,), "u": (3,), "s": (), "e": (0, 4)}
INPUTS = {name: _random.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()} | {
    "z": np.float32([[0, 0, 0], [2, 0, -3], [1.5, 1.5, 1.5]]),  # zeros and ties
    "odd": np.float32([2.5, np.nan, -np.inf, -0.5, np.inf, 1.5, -2.5, 0, 2.5, -1.7]),
    "n": np.array([[7, -7, 0, 3], [-4, 5, 5, -9], [1, 2, 8, 2]]),
    "ids": np.array([2, 0, 2, 1]),
    "at": np.array([[3, 0], [1, 2], [0, 1]]),
    "mask": np.array([[1, 0, 0, 1], [0, 0, 0, 0], [1, 1, 0, 1]], bool),
    "i": np.array(2),
}

TRACEABLE = {
    "making": """
        mg.eye(2, 3), mg.eye(2, dtype=mg.bool), mg.linspace(-1, 2, 7), mg.linspace(0, 9, 4, dtype=mg.long)
        mg.arange(end=3), mg.zeros(size=(2, 1)), mg.full((2,), s.detach()), mg.full_like(n, 3), mg.as_tensor(x)
        mg.ones_like(x, dtype=mg.bool, memory_format=mg.preserve_format), mg.as_tensor([1, 2]), mg.empty(0, 2)
        n.new_zeros(2, 3), x.new_ones((2,)), x.new_full((2,), 3), n.new_tensor([1.5]), x.new_ones(2, dtype=mg.long)
        mg.tensor([s.detach(), 2, u[1].detach()]), mg.tensor([[i, i], [1, 0]]), *mg.meshgrid(u, v, indexing="xy")
        mg.cat([mg.tensor([]), x, y], 1), mg.concat((n, x), axis=0), x.type(mg.half), n.type_as(x), x.to(copy=True)
    """,
    "arranging": """
        x.repeat(2, 1, 3), v.repeat(0), s.repeat(2), b.tile((2, 1)), mg.tile(v, dims=(2, 2)), e.repeat(2, 2)
        x.repeat_interleave(2), mg.repeat_interleave(b, repeats=3, dim=-2), x.repeat_interleave(0, 1)
        x.roll(5), b.roll((1, -5), (0, 2)), mg.roll(x, shifts=0, dims=1), e.roll(1, 0), mg.flip(x, dims=[1])
        b.movedim(0, -1), b.movedim((0, 1), (2, 0)), x.t(), v.t(), b.swapaxes(0, 2), mg.permute(b, dims=(2, 0, 1))
        b.unflatten(-1, (2, -1)), e.unflatten(1, (-1, 2)), v.expand_as(x), x.view_as(x.T), x.T.reshape_as(x)
        b.tril(), x.triu(1), mask.tril(-1), mg.triu(n, diagonal=-1), odd.view(2, 5).tril()
        x.diag(), x.diag(2), x.diag(-1), x.diag(4), u.diag(), u.diag(1), mg.diag(ids, -2)
        pad(x, (1, 2)), pad(b, (0, 1, -1, 2), value=2.5), pad(mask, (1, 0), value=True), pad(e, (0, 0, 1, 1))
        pad(b, (3, 1), "reflect"), pad(b, (2, 0, 1, 3), "replicate"), pad(b, (4, 1), "circular")
        pad(b, (-1, 3), "reflect"), pad(b, (2, -1), "circular"), one_hot(at, 5), *mg.split(x, [1, 3], dim=1)
        mg.hstack([x[:, :0], x, n]), mg.hstack((u, s, v)), mg.hstack([b, b]), mg.vstack([v, x]), mg.vstack([s, s])
        x.T.ravel(), mg.ravel(s), e.ravel()
    """,
    "selecting": """
        b.index_select(-1, ids), x.index_select(0, i), x.index_select(0, ids[:0]), x[i], x[i, i], x[None, ids]
        x.index_add(0, ids, m, alpha=-2), x.index_add(1, ids.int(), y), x.index_add(0, ids[:0], e)
        x.index_copy(1, ids[1:], y[:, :3]), x.index_fill(1, ids - 1, -2), x.index_fill(0, i, s)
        x.scatter(1, at, y[:, :2]), x.scatter(-1, at[:2], 9), mask.scatter(1, at, mask), x.scatter(1, at, value=2)
        x.scatter_add(0, ids.expand(3, 4), y), x.scatter_add(1, at[:, :0], y[:, :0]), mg.take_along_dim(x, at, 1)
        mg.take_along_dim(b, at[None, :1], 2), mg.take_along_dim(x, at), v.masked_fill(mask, 1), mg.where(mask, 1, y)
        x.index_put((ids[1:], ids[:3]), u), x.index_put((ids,), v, accumulate=True)
        *x.sort(), *x.sort(0, descending=True), *odd.sort(stable=True), *z.sort(stable=True, descending=True)
        mg.argsort(odd, stable=True, descending=True), *s.sort(), *e.sort(0)
        v.scatter(0, i, value=1), v.scatter(0, i, s), v.scatter_add(-1, i[None], s), s.scatter(0, i - 2, 7)
        mg.isin(n, ids), mg.isin(n, 5, invert=True), mg.isin(2, at), mg.isin(odd, odd[:3]), mg.isin(i, ids[:0])
    """,
    "reducing": """
        b.cumsum(1), odd.cumsum(0), mask.cumsum(-1), n.cumsum(0, dtype=mg.float), s.cumsum(0), e.cumsum(0)
        b.flatten()[:19].cumsum(0), z.cumprod(1), x.prod(), z.prod(1), z.prod(0, keepdim=True), n.prod(1), e.prod(0)
        n.count_nonzero(), mg.count_nonzero(odd), z.count_nonzero(dim=1), mask.count_nonzero((0, 1))
        x.var(), x.var(False), b.var((0, 2), keepdim=True), x.var(1, False, True), mg.std(x, dim=0, correction=2)
        z.std(1), x.std(axis=-1, keepdims=True, unbiased=False), *mg.var_mean(b, 1), (x + 100).var(1) / 10
        x.norm(), z.norm(dim=1), z.norm(1, 0), b.norm(3, (0, 1), True), x.norm(mg.inf), x.norm(-mg.inf, 1), e.norm()
        z.norm(3, 1), z.detach().norm(0), mg.linalg.vector_norm(b, dim=-1), mg.linalg.norm(v, 1), mg.linalg.norm(b)
        mg.linalg.norm(x, 1), mg.linalg.norm(b, -mg.inf, (2, 1), True), mg.linalg.norm(x, "fro")
        (x * 99).logsumexp(1), b.logsumexp((0, 2), True), n.logsumexp(0), odd.detach()[2:5, None].logsumexp(1)
    """,
    "products": """
        u.outer(v), mg.outer(ids, v), v.dot(v), x.mm(m), b.bmm(b.mT), mg.addmm(v, x, m, beta=2, alpha=-1)
        mg.addmm(odd[:4], x, m, beta=0), mg.baddbmm(z, b, b.mT, alpha=0.5)
        mg.einsum("bij,jk->bik", b, m), mg.einsum("ij,kj", x, y), mg.einsum("ba", x), mg.einsum("i , j -> ij", [u, v])
        mg.einsum("ii", m), mg.einsum("ii->i", m), mg.einsum("iji->j", b[:, :, :2]), mg.einsum("bij->", b)
        mg.einsum("...j,...j", b, x), mg.einsum("i...,j->...ij", b, v), mg.einsum("...j,j->j", b, v)
        mg.einsum("bij,jk,ik,->b", b, m, x, s), mg.einsum("ij,ij->i", x[:, :1], y), mg.einsum("ij,ik->jk", e, e)
    """,
    "elementwise": """
        odd.sign(), odd.round(), odd.ceil(), odd.trunc(), x.round(decimals=1), n.sign(), n.round(), n.ceil()
        x.reciprocal(), x.abs().log2(), x.abs().log10(), (n + 10).log2(), (2.0 ** mg.arange(-9, 31)).log2().floor()
        x.lerp(y, 0.3), x.lerp(y, 0.9), mg.lerp(x, v, y), x.addcmul(y, v, value=-2), mg.addcdiv(x, y, v, value=3)
        n.div(-2, rounding_mode="trunc"), mg.div(n, 2, rounding_mode="floor"), x.div(y / 3, rounding_mode="trunc")
        x.clamp_min(0), mg.clamp_max(x, y), mg.pow(2, x), mg.pow(2, ids), mg.div(1, x), mg.exp(input=x), +x
        x.mul(other=y), mg.eq(input=n, other=5), mg.maximum(x, other=y), x.gt(other=0), n.remainder(other=3)
        mask.logical_and(n), mg.logical_or(mask, z[:, :1]), mask.logical_xor(mask[0]), n.logical_not(), odd.isinf()
        odd.nan_to_num() / 4, odd.nan_to_num(1, 2, 3), mg.isclose(odd, odd + 2e-5), odd.isclose(odd, equal_nan=True)
    """,
    "writing": """
        w = x * 1; w[1].neg_(); w.addcmul_(y, v).addcdiv_(y, v).lerp_(y, 0.2); w[:, 0].relu_(); w, (x * 1).exp_()
        w = x * 1; w[:2].tril_(1); w.T.triu_(); w.index_add_(0, ids, m).scatter_add_(1, at, y[:, :2]); w[i] += v; w
        w = x * 1; w.scatter_(1, at, 5).index_copy_(0, ids[:2], m[:2]).index_fill_(1, i, 3); w[ids[1:]] *= v; w
        w = x * 1; r = w[1]; r.unsqueeze_(0); r += 2; w.unsqueeze_(1).transpose_(0, 2).squeeze_(); r * 1, w
        w = x * 1; w.detach_(); w + y
    """,
}
OFF_THE_XPU = {  # it has no complex numbers, and adds integers at indices on the CPU
    "complex": """
        mg.view_as_real(mg.polar(x.abs(), y)), mg.view_as_real(mg.complex(x, v) * mg.view_as_complex(m[:, :2] * 1))
        turn = mg.polar(mg.ones(3, 2), mg.outer(mg.arange(3), v[:2].detach())); q = b.reshape(2, 3, -1, 2); \
            mg.view_as_real(mg.view_as_complex(q) * turn[None, :]).flatten(2).type_as(b)
    """,
    "integers": "n.scatter_add(1, at, n), n.index_add(1, ids, n, alpha=2), n.index_put((ids,), i, accumulate=True)",
}
EAGER = {  # these read data
    "masks": """
        *mg.where(mask), *n.nonzero(as_tuple=True), *s.nonzero(as_tuple=True), x.masked_select(mask[0]), x[mask]
        x.repeat_interleave(ids, 1), x.repeat_interleave(i, output_size=24), one_hot(ids), ids.bincount(minlength=5)
        ids.bincount(v.detach()), ids[:0].bincount(), *z.detach().unique(return_inverse=True, return_counts=True)
        mg.unique(e.detach()), mg.allclose(x, x + 1e-9), x.allclose(y), x.equal(x * 1), mg.equal(x, x[0])
    """,
    "experts": """
        hit = one_hot(at, 5).permute(2, 1, 0); out = mg.zeros_like(x); \
            picks = [(k, *mg.where(hit[k])) for k in range(5)]; \
            [out.index_add_(0, top, x[None, top].reshape(-1, 4) @ m * y[top, j, None] * k) for k, j, top in picks]; out
        rows = x.repeat_interleave(2, dim=0); flat = at.view(-1); out = mg.empty_like(rows); \
            [out.__setitem__(flat == k, rows[flat == k] @ m * k) for k in range(5)]; out
        out = mg.zeros_like(x); row, j = mg.where(at == 1); out[row] += y[row, j, None] * x[row]; out
        [[x, y, m][k] * 1 for k in mg.greater(mask.sum(1), 0).nonzero()]
    """,
    "habits": """
        x[:i, i - 1 :], x.view(i, -1), mg.ones(i, i), mg.arange(i), x.narrow(1, i, i), x.select(0, i), *x.split(i)
        [*range(i)], f"{s:.3f} {i} {i:3d}", bool(s < i), max(i, 1) == 2, 8 in n, 4 in n, s in s, "%.2f" % s.detach()
        x.size() == mg.Size([3, 4]), isinstance(x.shape, mg.Size), x.size()[:1] + (2,), x.nelement(), mg.numel(b)
        b.shape.numel(), b.shape[1:].numel(), (x.shape + (2,)).numel(), ((2,) + x.size()).numel(), s.shape.numel()
        mg.Tensor(x.shape).shape, n.new(b.shape[1:]).shape, mg.LongTensor(s.shape).shape, mg.Tensor((3, 4))
        x.ndimension(), n.itemsize, x.cpu().is_cpu, x.is_meta, x.numpy(force=True).tolist(), x.to(n, True, True)
        reversed(x), x.is_sparse
        x.to(x.device, mg.half, True), x.to(mg.float, False) is x, x.to(mg.float, False, True) is x
        n.element_size(), x.nbytes, x.is_floating_point(), mg.is_tensor(x), mg.is_tensor(1), (np.float64(2) * x)
        x.stride(), b.mT.stride(), x[:, ::2].stride(1), v.expand(2, 4).stride(), x[None].stride()
        x * mg.tensor(2.0, device="cpu"), mg.where(mask, *mg.tensor([1.0, 2], device="cpu")), x[i.cpu()]
        x.masked_fill(mask, s.cpu()), x.clamp(max=s.cpu()), x.lerp(y, s.cpu()), x < s.cpu(), x[ids.cpu()]
        p = x.detach().clone().requires_grad_(); (p * y.detach()).sum().backward(); p.data.add_(p.grad, alpha=-2); \
            p.data[0] = 1; p.data -= 1; g = p.grad; p.grad.zero_(); p.detach(), g
        [getattr(mg.finfo(t), k) for t in (mg.half, mg.bfloat16, mg.float) for k in ("min", "max", "eps", "tiny")]
        mg.iinfo(mg.int8).min, mg.LongTensor([1, 2]), mg.FloatTensor(2, 3).shape, mg.Tensor(2, 3).shape, mg.Tensor([1])
        mg.BoolTensor([1, 0]), isinstance(n.cpu(), mg.LongTensor), x.type(mg.IntTensor), n.cpu().type().split(".")[1]
        isinstance(x.device, mg.device), isinstance(None, mg.device | None), mg.from_numpy(np.arange(3.0))
    """,
}


def lines_of(*tables):
    return [line.strip() for table in tables for line in table.strip().splitlines()]


def inputs_for(lib, line):
    used = {name: lib.tensor(array) for name, array in INPUTS.items() if re.search(rf"\b{name}\b", line)}
    return {name: x.requires_grad_(x.dtype.is_floating_point) for name, x in used.items()}


def evaluate(lib, line, inputs):
    """The line's results, then the gradient that they give each input."""
    functions = lib.nn.functional if lib is torch else mg.ops.functions
    names = {"mg": lib, "np": np, "pad": functions.pad, "one_hot": functions.one_hot, **inputs}
    *statements, last = map(str.strip, line.split(";"))
    exec("\n".join([*statements, f"results = {last}"]), names)
    results = names.pop("results")
    names.clear()
    results = list(results) if isinstance(results, (tuple, list)) else [results]
    taped = [y for y in results if lib.is_tensor(y) and y.requires_grad]
    upstream = [((lib.arange(y.numel(), device=y.device) + k) % 7 - 2.5).reshape(y.shape) for k, y in enumerate(taped)]
    leaves = [x for x in inputs.values() if x.requires_grad]
    found = lib.autograd.grad(taped, leaves, upstream, allow_unused=True) if taped else ()
    return [*(y.detach() if lib.is_tensor(y) else y for y in results), len(taped), *found]


def check(line, results):
    expected = evaluate(torch, line, inputs_for(torch, line))
    for number, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        note = f"result {number} of: {line}"
        if torch.is_tensor(wanted):
            assert f"torch.{got.dtype}" == str(wanted.dtype), note
            assert_close(got, wanted.numpy(), note=note)
        else:
            assert got == wanted, note


@pytest.mark.parametrize("group", TRACEABLE | EAGER)
def test_eager(device, group):
    for line in lines_of((TRACEABLE | EAGER)[group]):
        with mg.strict():
            check(line, evaluate(mg, line, inputs_for(mg, line)))


@NOT_ON_XPU
def test_complex_numbers_and_integer_sums(device, mode):
    lines = lines_of(*OFF_THE_XPU.values())
    inputs = [inputs_for(mg, line) for line in lines]
    results = mode(lambda: [evaluate(mg, *pair) for pair in zip(lines, inputs, strict=True)])()
    for pair in zip(lines, results, strict=True):
        check(*pair)


def test_traceable_lines_read_no_data():
    for line in lines_of(*TRACEABLE.values()):
        with mg.device("meta"):
            results = evaluate(mg, line, inputs_for(mg, line))
        expected = evaluate(torch, line, inputs_for(torch, line))
        assert [getattr(y, "shape", y) for y in results] == [getattr(y, "shape", y) for y in expected], line


@NOT_ON_XPU
def test_compiled(device):
    lines = [
        "b.cumsum(2), z.prod(1), z.std(1), mg.einsum('iji,...j', b[:, :, :2], z), pad(b, (3, 1), 'reflect')",
        lines_of(TRACEABLE["writing"])[1],
    ]
    inputs = [inputs_for(mg, line) for line in lines]
    results = mg.compile(lambda: [evaluate(mg, *pair) for pair in zip(lines, inputs, strict=True)])()
    for pair in zip(lines, results, strict=True):
        check(*pair)


def test_an_error_tells_pytorchs_tensors_from_ours():
    theirs = torch.ones(2)
    for call in (mg.ones(2).copy_, mg.ones(2).add, mg.exp, mg.zeros_like, mg.nn.Parameter):
        with pytest.raises(TypeError, match=r"got torch\.Tensor"):
            call(theirs)
    with pytest.raises(RuntimeError, match=r"must be a minigrad tensor of shape \(2,\), got torch\.Tensor"):
        mg.nn.RMSNorm(2).load_state_dict({"weight": theirs})
