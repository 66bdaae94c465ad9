"""A Module's tree and state, the containers, initial values, and what the layers refuse."""

import copy
import math
from collections import OrderedDict

import numpy as np
import pytest
from helpers import array, assert_close, leaf, required

import minigrad as mg
from minigrad import nn
from minigrad.nn import functional as F


def tangled(lib):
    """Children before parameters, buffers between them, a shared module, a tied weight and empty places."""
    nn = lib.nn
    model, shared = nn.Module(), nn.Linear(2, 2, bias=False)
    model.first = nn.Sequential(OrderedDict(a=shared, norm=nn.BatchNorm1d(2), again=shared))
    model.register_buffer("count", lib.tensor(0))
    model.register_parameter("late", None)
    model.gain = nn.Parameter(lib.ones(2))
    model.scratch = nn.Buffer(lib.ones(1), persistent=False)
    model.kept = nn.Buffer(lib.ones(1))
    model.register_module("absent", None)
    model.head = nn.Linear(2, 2)
    model.head.weight = shared.weight
    model.table = nn.ParameterDict({"z": lib.ones(1), "b": nn.Parameter(lib.ones(1))})
    model.late = nn.Parameter(lib.ones(3))
    return model


def test_listings_are_in_pytorchs_order():
    def listings(model):
        for options in ({}, {"prefix": "p"}, {"remove_duplicate": False}):
            yield from (model.named_parameters(**options), model.named_buffers(**options))
            yield model.named_modules(**options)
        yield from (model.named_parameters(recurse=False), model.named_buffers("p", False), model.named_children())
        yield from (model.state_dict().items(), model.state_dict(prefix="p.").items())

    ours, theirs = ([[name for name, _ in x] for x in listings(tangled(lib))] for lib in (mg, required("torch")))
    assert ours == theirs


def test_members_by_path():
    model = tangled(mg)
    assert model.get_submodule("") is model
    assert model.get_parameter("first.again.weight") is model.state_dict(keep_vars=True)["head.weight"]
    assert model.get_buffer("first.norm.running_var") is model.first[1].running_var
    model.set_submodule("first.norm", nn.ReLU(), strict=True)
    assert isinstance(model.first[1], nn.ReLU)
    for find, path in [
        (model.get_submodule, "gain"),
        (model.get_submodule, "first.other"),
        (model.get_parameter, "count"),
        (model.get_buffer, "gain"),
    ]:
        with pytest.raises(AttributeError, match=path.split(".")[-1]):
            find(path)


def test_a_name_keeps_its_kind():
    model = tangled(mg)
    before = [*model.state_dict()]
    for register, name, member in [
        (model.register_buffer, "gain", mg.ones(1)),
        (model.register_parameter, "count", nn.Parameter(mg.ones(1))),
        (model.register_parameter, "head", None),
        (model.add_module, "forward", nn.ReLU()),
        (model.add_module, "a.b", nn.ReLU()),
    ]:
        with pytest.raises(KeyError, match="cannot name"):
            register(name, member)
    with pytest.raises(TypeError, match="expected a Parameter"):
        model.register_parameter("plain", mg.ones(1))
    assert [*model.state_dict()] == before


def test_from_the_meta_device(device):
    source = tangled(mg).half()
    with mg.device("meta"):
        assigned, emptied = tangled(mg), nn.TransformerEncoderLayer(4, 2, 4)
        for fill in (nn.init.orthogonal_, nn.init.trunc_normal_, nn.init.eye_):
            fill(emptied.linear1.weight)
    with pytest.warns(UserWarning, match="assign=True"):
        assigned.load_state_dict(source.state_dict())
    with pytest.raises(RuntimeError, match="floating-point"):
        assigned.load_state_dict(source.state_dict() | {"gain": mg.tensor([1, 2])}, assign=True)
    assert assigned.late.device == "meta"
    assigned.load_state_dict(source.state_dict(), assign=True)
    assert assigned.head.weight is assigned.first.a.weight
    assigned.head(mg.ones(2, dtype=mg.float16)).sum().backward()
    assert assigned.head.weight.grad.meta == source.head.weight.meta
    assert assigned.head.weight.tolist() == source.head.weight.tolist()

    emptied.to_empty(device=device).norm1.reset_parameters()
    assert {p.device for p in emptied.parameters()} == {device}
    assert emptied.norm1.weight.tolist() == [1] * 4


def test_type_casts_integers_too():
    model = tangled(mg).type(mg.float64)
    assert {x.dtype for x in (*model.parameters(), *model.buffers())} == {mg.float64}


def test_a_deep_copy_has_no_gradients():
    model = tangled(mg)
    model.gain.sum().backward()
    twin = copy.deepcopy(model)
    assert (twin.gain.grad, [*twin.state_dict()]) == (None, [*model.state_dict()])
    assert twin.first.a is twin.first.again is not model.first.a


@pytest.mark.parametrize("make", [nn.ModuleList, lambda items: nn.Sequential(*items), nn.ParameterList])
def test_lists_act_like_lists(make):
    pool = [nn.Parameter(mg.ones(1)) if make is nn.ParameterList else nn.Linear(1, 1, False) for _ in range(8)]
    ours, plain = make(pool[:3]), pool[:3]
    for change in (
        lambda x: x.append(pool[3]),
        lambda x: x.insert(-1, pool[4]),
        lambda x: x.extend(iter(pool[5:7])),
        lambda x: x.__setitem__(-2, pool[7]),
        lambda x: x.pop(1),
        lambda x: x.__delitem__(slice(0, 3, 2)),
        lambda x: x.__iadd__(pool[:2]),
    ):
        change(ours), change(plain)
        assert [*map(id, ours)] == [*map(id, plain)]
        assert [name.split(".")[0] for name in ours.state_dict()] == [*map(str, range(len(plain)))]
    assert ours[mg.tensor(2)] is plain[2]
    assert (type(ours[1::2]), [*map(id, reversed(ours[1::2]))]) == (type(ours), [*map(id, plain[1::2][::-1])])
    for error, change in [
        (TypeError, lambda: ours.extend([pool[0], "x"])),
        (TypeError, lambda: ours.insert(0, "x")),
        (IndexError, lambda: ours.pop(99)),
    ]:
        with pytest.raises(error):
            change()
    assert [*map(id, ours)] == [*map(id, plain)]


def test_lists_join():
    a, b = nn.ReLU(), nn.Tanh()
    assert [*(nn.Sequential(a) + nn.Sequential(b)) * 2] == [a, b, a, b]
    assert [*nn.ModuleList([a, None]) + nn.ModuleList([b])] == [a, None, b]


def test_dicts_act_like_dicts():
    a, b = nn.ReLU(), nn.Tanh()
    table = nn.ModuleDict([("z", a), ("y", b)])
    table.update(nn.ModuleDict({"x": a, "z": b}))
    del table["y"]
    assert ([*table.items()], "y" in table, "x" in table, table.x) == ([("z", b), ("x", a)], False, True, a)
    assert (table.pop("z"), len(table), table.clear(), len(table)) == (b, 1, None, 0)
    with pytest.raises(KeyError):
        table["z"]


@pytest.mark.parametrize("shape", [(3, 5), (5, 3), (2, 2, 3)])
def test_orthogonal_and_eye(device, shape):
    w = array(nn.init.orthogonal_(nn.Parameter(mg.empty(shape)), gain=2)).reshape(shape[0], -1)
    np.testing.assert_allclose(w @ w.T if len(w) < len(w.T) else w.T @ w, 4 * np.eye(min(w.shape)), atol=1e-5)
    assert_close(nn.init.eye_(mg.ones(shape[:2])), np.eye(*shape[:2]))


def test_truncated_normal_inverts_the_distribution_function(device):
    shares = array(mg.rand(50))
    mg.manual_seed(0)
    values = array(nn.init.trunc_normal_(mg.empty(50), a=-9, b=9))
    np.testing.assert_allclose([(1 + math.erf(x / math.sqrt(2))) / 2 for x in values], shares, atol=1e-6)


def test_a_generator_gives_the_same_initial_values():
    for fill in (nn.init.kaiming_normal_, nn.init.xavier_uniform_, nn.init.trunc_normal_, nn.init.orthogonal_):
        a, b, c = (fill(mg.empty(2, 2), generator=mg.Generator().manual_seed(seed)).tolist() for seed in (1, 1, 2))
        assert a == b != c


def test_embeddings():
    frozen = nn.Embedding.from_pretrained(mg.tensor([[1.0], [2.0]]), padding_idx=-1)
    assert (frozen(mg.tensor([1, 0])).tolist(), frozen.weight.requires_grad, frozen.padding_idx) == (
        [[2], [1]],
        False,
        1,
    )
    assert (array(nn.Embedding(3, 2, padding_idx=1).weight) == 0).all(1).tolist() == [False, True, False]


def test_gradient_and_vector_utilities(device):
    a, b, unused = leaf([[1.0, 2.0]]), leaf(3.0), leaf([4.0])
    (a * b * mg.tensor([-1.0, 0.25])).sum().backward()
    nn.utils.clip_grad_value_([a, b, unused], 1.0)
    assert (a.grad.tolist(), b.grad.item(), unused.grad) == ([[-1, 0.75]], -0.5, None)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector([a, b, unused]).flip(0), [a, b, unused])
    assert (a.tolist(), b.item(), unused.tolist()) == ([[4, 3]], 2, [1])


def test_a_hook_edits_what_is_loaded():
    def load(lib):
        def join(state, prefix, *_):
            state[f"{prefix}weight"] = lib.cat([state.pop(f"{prefix}q"), state.pop(f"{prefix}k")])

        def double(module, state, prefix, *_):
            state[f"{prefix}0.weight"] = 2 * lib.ones_like(module[0].weight)

        model = lib.nn.Sequential(lib.nn.Linear(1, 1, bias=False), lib.nn.Linear(1, 2, bias=False))
        model[1]._register_load_state_dict_pre_hook(join)
        given, seen = {"1.q": lib.tensor([[3.0]]), "1.k": lib.tensor([[4.0]])}, []
        with model.register_load_state_dict_pre_hook(double):
            (mg.compile(model) if lib is mg else model).load_state_dict(given)
            seen.append([p.tolist() for p in model.parameters()])
        return seen, list(given), model.load_state_dict(given, strict=False).missing_keys

    assert load(mg) == load(required("torch"))


def test_choosing_an_attention_kernel_is_a_hint():
    x = mg.randn(2, 3, 4)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        inside = F.scaled_dot_product_attention(x, x, x)
    assert inside.equal(F.scaled_dot_product_attention(x, x, x))


def test_likely_mistakes_warn():
    with pytest.warns(UserWarning, match="broadcast"):
        F.mse_loss(mg.ones(3, 1), mg.ones(3))
    with pytest.warns(UserWarning, match="so it is 1"):
        assert nn.Softmax()(mg.ones(1, 2)).tolist() == [[0.5, 0.5]]


def test_a_refused_batch_leaves_the_statistics():
    norm = nn.BatchNorm1d(2)
    for shape, words in [((1, 2), "more than one"), ((3, 3), "each channel"), ((2,), "must be")]:
        with pytest.raises(ValueError, match=words):
            norm(mg.ones(shape))
    assert [x.tolist() for x in norm.buffers()] == [[0, 0], [1, 1], 0]


def attend(x, key=None, **options):
    return nn.MultiheadAttention(2, 1)(x, x if key is None else key, x, **options)


@pytest.mark.parametrize(
    ("error", "words", "call"),
    [
        (AttributeError, "nn.Conv2d is not supported", lambda x: nn.Conv2d),
        (AttributeError, "conv2d is not supported", lambda x: F.conv2d),
        (TypeError, "SDPBackend", lambda x: nn.attention.sdpa_kernel("flash").__enter__()),
        (NotImplementedError, "max_norm", lambda x: nn.Embedding(2, 2, max_norm=1.0)),
        (NotImplementedError, "sparse", lambda x: F.embedding(x.long(), x, sparse=True)),
        (ValueError, "padding_idx", lambda x: nn.Embedding(2, 2, 2)),
        (TypeError, "floating-point", lambda x: F.elu(x.long())),
        (ValueError, "even", lambda x: F.glu(x, 0)),
        (ValueError, "min_val", lambda x: F.hardtanh(x, 1, 0)),
        (ValueError, "slopes", lambda x: F.prelu(x, mg.ones(3))),
        (ValueError, "divide", lambda x: nn.GroupNorm(2, 3)),
        (ValueError, "reduction", lambda x: F.l1_loss(x, x, reduction="batchmean")),
        (ValueError, "takes logits", lambda x: F.binary_cross_entropy(x * 2, x)),
        (ValueError, "same shape", lambda x: F.binary_cross_entropy_with_logits(x, x[0])),
        (ValueError, "pos_weight", lambda x: F.binary_cross_entropy_with_logits(x[0], x[0], pos_weight=x)),
        (IndexError, "out of range", lambda x: F.nll_loss(x, mg.tensor([0, -1, 1]))),
        (ValueError, "needs targets", lambda x: F.nll_loss(x, mg.tensor([0, 1]))),
        (ValueError, "multiple of num_heads", lambda x: nn.MultiheadAttention(5, 2)),
        (ValueError, "expected query", lambda x: attend(x, x[:2])),
        (ValueError, "attn_mask must have shape", lambda x: attend(x, attn_mask=x)),
        (TypeError, "bool or floating", lambda x: attend(x, key_padding_mask=x[:, 0].long())),
        (ValueError, "'gelu'", lambda x: nn.TransformerEncoderLayer(2, 1, activation="swish")),
        (ValueError, "two axes", lambda x: nn.init.xavier_normal_(x[0])),
        (ValueError, "nonlinearity", lambda x: nn.init.calculate_gain("gelu")),
        (ValueError, "after the first axis", lambda x: nn.utils.rnn.pad_sequence([x, x.T])),
        (ValueError, "CUDA device", lambda x: nn.ReLU().cuda("cpu")),
    ],
)
def test_refusals(error, words, call):
    with pytest.raises(error, match=words):
        call(mg.ones(3, 2))


def test_a_compiled_module_stands_for_its_original():
    class Model(nn.Linear):
        def _twice(self):
            return 2 * self.k

        def state_dict(self):
            return {"extra": 1}

    compiled = mg.compile(model := Model(1, 1, bias=False))
    compiled.apply(lambda module: nn.init.ones_(module.weight))
    compiled.k, inner = 2, compiled.forward
    compiled.forward = lambda x: inner(x) * 3
    assert (list(compiled.modules()), compiled._twice(), compiled.state_dict()) == ([model], 4, {"extra": 1})
    del compiled.k
    assert (compiled(mg.ones(1)).item(), hasattr(model, "k")) == (3, False)
