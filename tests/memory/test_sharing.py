"""Where PyTorch shares memory, a write reaches the other side or raises. What the tape saved never changes."""

import copy
import functools
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import NOT_ON_XPU, assert_close, leaf, required

import minigrad as mg
from minigrad import nn
from minigrad.memory import sharing
from minigrad.memory.backing import origin
from minigrad.nn import functional as F
from minigrad.utils.checkpoint import checkpoint

# Each script runs in both libraries. It ends in what is compared, and the comment has the right value.
WITH_ARRAYS = [
    "w = nn.Parameter(lib.zeros(3)); w.data.numpy()[1] = 7; w  # [0, 7, 0]",
    "x = lib.arange(6); np.random.RandomState(0).shuffle(x.numpy()); x  # [5, 2, 1, 3, 0, 4]",
    "x = lib.from_numpy(a); y = x * 1; a[:] = 3; x + y  # [3, 4, 5, 6]",
    "lib.from_numpy(a).mul_(3); a  # [0, 3, 6, 9]",
    "x = lib.zeros(2); seen = x.numpy(); x += 1; x[0] = 5; seen  # [5, 1]",
    "x = lib.zeros(2, 2); row = x[1]; x.t()[0].numpy()[:] = 4; row  # [4, 0]",
    "x = lib.zeros(3); np.asarray(x)[0] = 1; x.numpy().copy()[1] = 2; np.asarray(x, np.float64)[2] = 3; x  # [1, 0, 0]",
    "xs = [lib.as_tensor(a), lib.Tensor(a), lib.FloatTensor(a), lib.from_dlpack(a)]; a += 1; sum(xs)  # [4, 8, 12, 16]",
    "xs = [lib.tensor(a), lib.as_tensor(a, dtype=lib.int64), lib.from_numpy(a).clone()]; a += 1; sum(xs)[1]  # 3",
    "x, y = lib.from_numpy(a[:3]), lib.from_numpy(a[1:]); del a; x.fill_(7); y  # [7, 7, 3]",
    "x = lib.from_numpy(a.reshape(2, 2).T); x.contiguous().zero_(); x.reshape(-1).zero_(); x[0] = 9; a  # [9, 1, 9, 3]",
    "x = lib.from_numpy(a); kept = [x.flip(0), x[[1, 2]], x.cumsum(0)]; a[:] = 0; lib.cat(kept).sum()  # 19",
    "x = lib.arange(4.0); x[lib.tensor(2)].numpy()[...] = 9; x  # [0, 1, 9, 3]",
    "x = lib.ones(2, requires_grad=True); x.numpy(force=True)[0] = 3; x  # [3, 1]",
    "z = lib.zeros(2, dtype=lib.complex64); z.imag.numpy()[1] = 2; lib.view_as_real(z)  # [[0, 0], [0, 2]]",
    "p = nn.Parameter(lib.from_numpy(a)); p.sum().backward(); lib.optim.SGD([p], lr=1).step(); a  # [-1, 0, 1, 2]",
    "p = lib.ones(2, requires_grad=True); p.sum().backward(); g = p.grad.numpy(); p.sum().backward(); g  # [2, 2]",
    "x = lib.zeros(4); p = nn.Parameter(x[2:]); p.detach().numpy()[0] = 1; x  # [0, 0, 1, 0]",
    "x = lib.from_numpy(windows(a, 3, writeable=True)); a += 1; x[1]  # [2, 3, 4]",
    "x = lib.from_numpy(windows(a, 3)); y = x.contiguous(); a += 1; x - y  # [[1] * 3] * 2",
    "w = nn.Parameter(lib.ones(2)); v = w[:1]; v.register_hook(lambda g: g * 9); w.data.numpy()[1] = 0; "
    "lib.autograd.grad(v.sum(), w)[0]  # [9, 0]",
    "(x,) = lib.utils.data.DataLoader([a], batch_size=None); x.zero_(); a  # [0, 0, 0, 0]",
]
BETWEEN_TENSORS = [
    "w = nn.Parameter(lib.zeros(1, 2)); tied = nn.Parameter(w.t()); w.data += 1; tied.data[0] = 5; w  # [[5, 1]]",
    "flat, p = lib.zeros(3), nn.Parameter(lib.ones(2)); p.data = flat[:2]; flat += 1; p.data *= 4; flat  # [4, 4, 1]",
    "x = lib.zeros(3); v = x[1:].requires_grad_(); x += 2; (v * v).sum().backward(); v.grad  # [4, 4]",
    "x = lib.zeros(3); p, q = nn.Parameter(x[:2]), nn.Parameter(x[1:]); del x; p.data += 1; q  # [1, 0]",
    "x = lib.zeros(2); old, v = x.detach(), x[1:]; x.data = lib.ones(2); v += 3; old + x  # [1, 4]",
    "v, p = lib.zeros(2), nn.Parameter(lib.ones(1, 2)); nn.utils.vector_to_parameters(v, [p]); v += 3; p  # [[3, 3]]",
    "p = nn.Parameter(lib.zeros(2, 3).t()); p.stride(), p.is_contiguous()  # ((1, 3), False)",
    "x = lib.zeros(2, 2); lib.einsum('ii->i', x).add_(1); lib.einsum('ij->ji', x)[0] += 2; x  # [[3, 0], [2, 1]]",
    "x = lib.zeros(2, 2, 2); lib.einsum('iji->ij', x).add_(1); x  # [[[1, 0], [1, 0]], [[0, 1], [0, 1]]]",
    "x = lib.ones(2, 2); d = lib.einsum('ii->i', x.t()); x *= 2; d.tolist(), d.stride()  # ([2, 2], (3,))",
    "x = lib.ones(2, 2); lib.einsum('ij->i', x).zero_(); lib.einsum('ij,ij->ij', x, x).zero_(); x.sum()  # 4",
    "z = lib.tensor([1 + 2j]); z.real.mul_(3); z.imag[0] = 5; c = z.conj(); c += 1j; z  # [3 + 4j]",
    "x = lib.ones(1, 2); z = lib.view_as_complex(x); z *= 1j; lib.view_as_real(z)[0, 1] = 7; x  # [[-1, 7]]",
    "x = lib.zeros(2); y, z = copy.copy(x), lib.Tensor(x) if x.is_cpu else x; y += 1; z += 1; x  # [2, 2]",
    "x = lib.zeros(2); y, v = copy.deepcopy([x, x[1:]]); v += 1; lib.cat([x, y])  # [0, 0, 0, 1]",
    "x = lib.zeros(2); y, v = copy.deepcopy([x, x[1:].requires_grad_()]); y += 1; v  # [1]",
    "z = lib.zeros(1, dtype=lib.complex64); z.real = 2; z.imag += 1; z  # [2 + 1j]",
    "p = nn.Linear(1, 1); p.bias.sum().backward(); g = p.bias.grad; p.double().bias.sum().backward(); g  # [2]",
    "y = lib.ones(2, 3, 4).transpose(1, 2).relu(); y.transpose(1, 2).flatten(1)[:, 0] = 0; y.sum()  # 22",
    "y = lib.zeros(2, 3).t().clone(); y.contiguous().add_(1); y.reshape(-1).add_(1); y.sum()  # 0",
    "w = nn.Parameter(lib.ones(2, 3).t()); w.sum().backward(); w.grad.flatten().zero_(); w.grad.sum()  # 6",
    "y = lib.ones(3, 2) + lib.ones(4, 2, 3).mT; y.flatten(1)[:, 0] = 0; y.sum()  # 40",
    "x = lib.zeros(2); Same.apply(x).add_(1); x  # [1, 1]",
    "h = nn.Parameter(lib.tensor([-1.0, 2])) * 1; h.retain_grad(); h.relu_().sum().backward(); h.grad  # [1, 1]",
]


def outcome(lib, script, wrap=lambda function: function):
    class Same(lib.autograd.Function):
        forward = staticmethod(lambda ctx, x: x)

    *statements, last = script.partition("  # ")[0].split("; ")
    lines = ["a = np.arange(4, dtype=np.float32)", *statements, f"return {last}"]
    names = {"lib": lib, "nn": lib.nn, "np": np, "copy": copy, "Same": Same}
    names["windows"] = np.lib.stride_tricks.sliding_window_view
    exec("def script():\n " + "\n ".join(lines), names)
    function = wrap(names["script"])
    results = [function() for _ in range(4)]
    return [x.tolist() if hasattr(x, "tolist") else x for x in results]


def expected(script):
    return [eval(script.partition("  # ")[2])] * 4


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("script", WITH_ARRAYS + BETWEEN_TENSORS)
def test_the_right_values_are_pytorchs(script):
    assert outcome(required("torch"), script) == expected(script)


@pytest.mark.parametrize("script", WITH_ARRAYS)
def test_with_arrays(script):
    assert outcome(mg, script) == expected(script)


@pytest.mark.parametrize("script", BETWEEN_TENSORS)
def test_between_tensors(script, device):
    assert outcome(mg, script) == expected(script)


@pytest.mark.slow
def test_inside_a_compiled_function(device):
    for script in WITH_ARRAYS * (device == "cpu") + BETWEEN_TENSORS:
        assert outcome(mg, script, mg.compile) == expected(script), script


LAID_OUT = """x * 2; 2 - x; x + y; y + x; x + y[0]; y[0] * x; x > y; x.clone(); x.double(); x.abs().log2(); x.round()
x**2; 2**x; x.clamp(0, 1); F.gelu(x); F.silu(x); F.leaky_relu(x); F.dropout(x); lib.where(x > 0, x, y); x.lerp(y, 0.5)
lib.zeros_like(x); x.clone(memory_format=lib.contiguous_format); x.contiguous(); x.masked_fill(x > 0, 1); x.softmax(1)
x.cumsum(0); x.sum(0); x.tril(); x @ y.mT; F.layer_norm(x, x.shape[-1:]); F.normalize(x); x[:, ::2] * 2
copy.deepcopy(nn.Parameter(x)); F.logsigmoid(x)"""


@pytest.mark.parametrize("order", [(2, 0, 1), (0, 2, 1), (1, 0, 2)])
def test_results_have_pytorchs_strides(order):
    def strides(lib):
        x = lib.ones(3, 4, 5).permute(order)
        names = {"x": x, "y": lib.ones(x.shape), "lib": lib, "nn": lib.nn, "F": lib.nn.functional, "copy": copy}
        return {code: eval(code, names).stride() for code in LAID_OUT.replace("\n", "; ").split("; ")}

    assert strides(mg) == strides(required("torch"))


def test_a_computed_tensor_can_be_viewed_although_pytorch_refuses(mode):
    write = mode(lambda y: y.view(-1)[1:3].add_(10).sum())
    for _ in range(3):
        y = mg.arange(6).view(2, 3).t() * 1
        flat = y.t().reshape(-1)
        write(y)
        flat[0] = 7
        y.reshape(-1).zero_()
        assert (y.tolist(), flat.tolist()) == ([[7, 13], [11, 4], [2, 5]], [7, 11, 2, 13, 4, 5])


def test_where_pytorch_refuses_the_array_is_a_read_only_copy(device):
    w = leaf([1.0, 2.0])
    for x in [w] if device == "cpu" else [w, w.detach()]:
        with pytest.raises(ValueError, match="read-only"):
            x.numpy()[0] = 5
    before = w.numpy()
    w.data += 1
    assert before.tolist() == [1, 2]
    for call in (np.exp, np.asarray, lambda x: np.array([x, x])):
        with pytest.raises(RuntimeError, match=r"detach\(\)"):
            call(w)
    np.array(w.detach())[0] = 5
    assert w.new_tensor([w[0], w[1]]).tolist() == np.asarray(w.detach()).tolist() == [2, 3]


def test_arrays_that_no_tensor_can_lie_in_are_copied():
    a, record = np.arange(4.0), np.zeros(2, [("flag", "u1"), ("x", "f8")])
    overlapping = np.lib.stride_tricks.as_strided(a, (2, 3), (8, 8))
    for array in (a[::-1], a.astype(">f8"), record["x"], overlapping, a[:0]):
        before = array.tolist()
        assert mg.from_numpy(array).add_(1).sub(1).tolist() == before == array.tolist()


def test_a_read_only_array_is_followed_until_the_tensor_is_written():
    a = np.zeros(2)
    locked = a.view()
    locked.flags.writeable = False
    x = mg.from_numpy(locked)
    first = x[:1]
    a += 1
    x += 1
    a += 10
    assert (x.tolist(), first.tolist(), a.tolist()) == ([2, 2], [2], [11, 11])


@pytest.mark.parametrize("dtype", [mg.bool, mg.bfloat16, mg.float16, mg.int64, mg.complex128])
def test_every_width_of_element(dtype):
    x = mg.zeros(2, 2, dtype=dtype)
    array = x.T.numpy()
    array[0, 1] = 1
    x[0, 0] = 1
    assert x.tolist() == array.T.tolist() == [[1, 0], [1, 0]]


def test_a_changed_sign_of_zero_is_seen():
    x = mg.from_numpy(a := np.zeros(1))
    assert (1 / x).item() == np.inf
    a *= -1
    assert (1 / x).item() == -np.inf


class Scale(mg.autograd.Function):
    @staticmethod
    def forward(ctx, w, x):
        ctx.save_for_backward(x)
        return w * x

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0], None


@pytest.mark.parametrize("product", [mg.mul, mg.compile(mg.mul), Scale.apply, lambda w, x: checkpoint(mg.mul, w, x)])
@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[None][0], lambda x: x[mg.arange(2)]])
def test_the_tape_keeps_what_the_forward_saw(product, part):
    w, x = leaf([1.0, 1.0]), mg.from_numpy(buffer := np.zeros(2, np.float32))
    total = 0
    for i in range(1, 5):
        buffer[:] = i
        total = total + product(w, part(x)).sum()
    buffer[:] = 100
    total.backward()
    assert w.grad.tolist() == [10, 10]


def test_looking_at_a_tensor_keeps_the_hooks_of_its_views():
    h, seen = leaf([1.0, 2.0]) * 2, []
    view = h[1:]
    view.register_hook(seen.append)
    array = h.detach().numpy()
    (view * 3).sum().backward()
    assert [x.tolist() for x in seen] == [[3]] and array.tolist() == [2, 4]


def test_a_checkpoint_updates_a_shared_running_mean_once():
    norm = nn.BatchNorm1d(1, momentum=0.5)
    mean = norm.running_mean.numpy()
    checkpoint(norm, mg.tensor([[1.0], [3.0]])).sum().backward()
    assert mean.tolist() == norm.running_mean.tolist() == [1]


def test_a_checkpoint_sees_a_view_that_it_closes_over_as_it_was():
    x, w = mg.from_numpy(array := np.ones(4, np.float32)), leaf([1.0, 1.0])
    view = x[:2]
    loss = checkpoint(lambda w: (w * w * view).sum(), w)
    x += 1
    loss.backward()
    assert (w.grad.tolist(), view.tolist(), array.tolist()) == ([2, 2], [2, 2], [2] * 4)


@pytest.mark.parametrize("key", [0, [0]])
def test_a_write_leaves_the_rest_of_a_mapped_file_alone(key, tmp_path, monkeypatch):
    x = mg.from_numpy(np.memmap(tmp_path / "table", np.float32, "w+", shape=(2,)))
    store, other = sharing.Share.store, np.memmap(tmp_path / "table", np.float32)

    def store_after_another_process(*args):
        other[1] = 7
        store(*args)

    monkeypatch.setattr(sharing.Share, "store", store_after_another_process)
    x[key] = 1
    assert other.tolist() == x.tolist() == [1, 7]


@pytest.mark.parametrize("key", [lambda i: i, lambda i: [i]])
@pytest.mark.parametrize("make", [mg.tensor, mg.from_numpy])
def test_threads_write_rows_of_their_own(make, key, request):
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-5)
    x = make(array := np.zeros((3, 2)))

    def count(i):
        for _ in range(30):
            x[key(i)] += 1

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(count, range(3)))
    assert x.tolist() == [[30, 30]] * 3 and array.max() == 30 * (make is mg.from_numpy)


@pytest.mark.parametrize("again", [lambda x: x.view(2, 3), lambda x: x.t(), lambda x: x.flatten()[:6]])
def test_tying_again_and_again_builds_no_chain(again):
    p = nn.Parameter(mg.ones(2, 3))
    first = p.detach()
    for _ in range(20):
        p.data = again(p.data)
    first += 1
    assert len(origin(p)[1]) <= 1 and p.sum().item() == 12


def test_a_step_replays_on_a_slice_that_requires_grad():
    data, w = mg.arange(8.0), leaf([2.0])

    @mg.compile
    def step(x):
        w.data.add_(1)
        return mg.autograd.grad((w * x * x).sum(), x)[0]

    assert [step(data[i : i + 1].requires_grad_()).item() for i in range(6)] == [2 * (3 + i) * i for i in range(6)]
    assert step._jit.history.counts["replayed"] >= 4
    assert step(w.data[:1][None][0].requires_grad_()).item() == 2 * 9 * 9
    assert step(w.data.expand(2)[:1].requires_grad_()).item() == 2 * 10 * 10


def autoencoder(lib, wrap):
    rng = np.random.default_rng(0)
    encoder, decoder = lib.nn.Linear(4, 2, bias=False), lib.nn.Linear(2, 4, bias=False)
    encoder.weight.data.copy_(lib.tensor(rng.normal(size=(2, 4))))
    decoder.weight = lib.nn.Parameter(encoder.weight.t())
    optimizer = lib.optim.SGD([encoder.weight, decoder.weight], lr=0.05, momentum=0.5)

    @wrap
    def step(x):
        (decoder(encoder(x).tanh()) - x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(8):
        step(x := lib.tensor(rng.normal(size=(3, 4)), dtype=lib.float32))
    return [encoder.weight.tolist(), decoder.weight.t().tolist()], step, x


def test_weights_tied_through_a_view_train_as_in_pytorch(device, mode):
    weights, step, x = autoencoder(mg, mode)
    assert weights[0] == weights[1]
    assert mode is not mg.compile or step.explain(x).mode == "replay"
    assert_close(mg.tensor(weights), autoencoder(required("torch"), lambda step: step)[0])


def test_a_step_replays_on_a_buffer_that_is_refilled():
    buffer, table = np.zeros((4, 2), np.float32), np.ones(2, np.float32)
    x, scale = mg.from_numpy(buffer), mg.from_numpy(table)
    step = mg.compile(lambda x: (x.view(-1, 2) * scale).sum())
    for i in range(8):
        buffer[:], table[:] = i, i + 1
        assert step(x[i % 3 : i % 3 + 2]).item() == 4 * i * (i + 1)
    assert step._jit.history.counts["replayed"] >= 6


def test_a_step_pauses_only_while_an_array_shares_its_weight():
    w = mg.zeros(2)
    step = mg.compile(lambda: w.add_(1).sum(), fullgraph=True)
    step(), step(), step()
    array = w.numpy()
    step(), step()
    report = step.explain()
    assert (array.tolist(), w.tolist(), report.mode) == ([5, 5], [5, 5], "pause")
    assert "shares memory with an array" in report.why[0]
    del array
    assert (step().item(), step.explain().mode) == (12, "replay")


def allocated(function):
    """The most bytes that were in use at once, beyond those at the start."""
    function()
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_batch_of_a_large_array_costs_only_the_batch(mode):
    array = np.ones((50_000, 10, 10), np.float32)
    data, ids = mg.from_numpy(array), mg.arange(8)
    table = data.view(-1, 100)

    @mode
    def batches():
        parts = [data[ids], data[8:16], data[ids[3]], data.index_select(0, ids), F.embedding(ids, table), table[3]]
        return sum(x.sum() for x in parts)

    for _ in range(4):
        batches()
    assert min(allocated(batches) for _ in range(3)) < array.nbytes / 40
    array[3] = 0
    assert batches().item() == 100 * (7 + 8 + 0 + 7 + 7 + 0)


def test_the_pieces_of_an_array_do_not_each_compare_all_of_it(monkeypatch):
    compared, bits = [], sharing._bits
    monkeypatch.setattr(sharing, "_bits", lambda a, b: compared.append(a.size) or bits(a, b))
    rows = mg.from_numpy(array := np.ones((50, 4))).unbind()
    assert sum(x.sum() for x in rows).item() == 200
    assert sum(compared) <= 10 * array.size


def test_one_row_as_an_array_costs_only_the_row():
    data = mg.ones(10_000, 100)
    assert allocated(lambda: [data[i].numpy().sum() for i in range(3)]) < data.nbytes / 40


def test_an_array_that_nothing_else_holds_is_not_copied():
    assert allocated(lambda: mg.from_numpy(np.ones(1_000_000, np.uint8)).amax()) < 1_500_000


def test_the_tape_keeps_one_copy_of_an_array_that_stays_the_same():
    w, x = leaf([1.0] * 500), mg.from_numpy(array := np.ones((500, 500), np.float32))
    assert allocated(lambda: [x @ w for _ in range(20)]) < array.nbytes


@NOT_ON_XPU
@pytest.mark.parametrize("is_kept", [False, True])
def test_parts_of_a_vector_are_written_by_themselves(device, is_kept):
    parameters = [nn.Parameter(mg.zeros(1000)) for _ in range(20)]
    nn.utils.vector_to_parameters(vector := mg.ones(20_000), parameters)
    vector = vector if is_kept else None
    with mg.profile() as profile, mg.no_grad():
        for p in parameters:
            p += 1
    assert profile.bytes_moved <= 3 * 80_000
    assert (vector if is_kept else nn.utils.parameters_to_vector(parameters)).unique().tolist() == [2]
    del vector
    assert not any(p._now()._cell.backing for p in parameters)
