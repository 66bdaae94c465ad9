"""Every op's tests, made from its record in op_records.py, on every device."""

import contextlib
import dataclasses

import numpy as np
import pytest
from helpers import EVERY_DEVICE, NOT_ON_XPU, ON_XPU, array, as_list, assert_close
from op_records import RECORDS, X, assign
from op_samples import check, expected_of, samples

import minigrad as mg
from minigrad.base import dtypes as every_dtype
from minigrad.core.op import OPS
from minigrad.explain.which_kernel import watching
from minigrad.plugins.kernel import ruling_dtypes

pytestmark = EVERY_DEVICE

BUILT_IN = set(OPS)  # before any test registers one
every_op = pytest.mark.parametrize("name", RECORDS)
differentiable_ops = pytest.mark.parametrize("name", [name for name, r in RECORDS.items() if r.differentiable])


def real_form(case, inputs):
    """The case as a function of real float64 tensors, and those tensors."""
    varying = [i for i, spec in enumerate(case.inputs) if isinstance(spec, X)]
    as_pairs = inputs[varying[0]].dtype.is_complex

    def function(*leaves):
        given = dict(zip(varying, (x[0] + x[1] * 1j if as_pairs else x for x in leaves), strict=True))
        results = as_list(case.call(*(given.get(i, x) for i, x in enumerate(inputs))))
        parts = [part for y in results for part in ((y.real, y.imag) if y.dtype.is_complex else (y,))]
        return [part for part in parts if part.dtype.is_floating_point]

    leaves = [mg.stack([inputs[i].real, inputs[i].imag]) if as_pairs else inputs[i].clone() for i in varying]
    return function, [x.requires_grad_() for x in leaves]


def uneven(y):
    return (mg.arange(y.numel()) % 5 * 0.75 - 1.25).reshape(y.shape).to(y.dtype)


def input_gradients(results, leaves, **options):
    found = mg.autograd.grad(results, leaves, [uneven(y) for y in results], allow_unused=True, **options)
    return [mg.zeros_like(x) if g is None else g for g, x in zip(found, leaves, strict=True)]


def test_every_op_has_a_record():
    assert set(RECORDS) == BUILT_IN


@pytest.mark.parametrize("name", [name for name, record in RECORDS.items() if record.special])
def test_nan_infinities_and_other_given_floats(name, device):
    for case in RECORDS[name].special:
        inputs = [mg.tensor(x, mg.float32) for x in case.inputs]
        check(name, case.call(*inputs), expected_of(case, inputs), str(case.inputs))


def test_assigning_rows_gives_what_put_rows_gives(device):
    """An assignment may write in place, and then does not reach the op."""
    for case, inputs, _, note in samples("put_rows", RECORDS["put_rows"].dtypes):
        check("put_rows", assign(*inputs), expected_of(case, inputs), note)


@every_op
def test_record_reaches_its_op_with_empty_inputs_and_errors(name, monkeypatch):
    op, calls = OPS[name], []
    spy = dataclasses.replace(
        op, built_in=False, infer_meta=lambda *a, **k: calls.append(name) or op.infer_meta(*a, **k)
    )
    sizes = []
    for case, inputs, _, note in samples(name, RECORDS[name].dtypes[:1]):
        with monkeypatch.context() as patch:
            patch.setitem(OPS, name, spy)
            case.call(*inputs)
        assert calls, note
        calls.clear()
        sizes += [x.numel() for x in inputs]
    assert 0 in sizes
    assert RECORDS[name].errors


@every_op
def test_forward_and_meta(name, device):
    record = RECORDS[name]
    for case, inputs, dtype, note in samples(name, record.dtypes):
        results = as_list(case.call(*inputs))
        check(name, results, expected_of(case, inputs), note)
        assert results[0].dtype is (record.result(dtype) if callable(record.result) else record.result or dtype), note
        assert all(y.device is device and y.numpy().dtype == y.dtype.numpy for y in results), note
        if name != "transfer":  # which needs data
            shapes_only = [x.to("meta") for x in inputs]
            with mg.device("meta"):
                inferred = as_list(case.call(*shapes_only))
            assert [(y.shape, y.dtype) for y in inferred] == [(y.numpy().shape, y.dtype) for y in results], note


@every_op
@pytest.mark.slow
def test_compiled_forward(name, device):
    drawn = list(samples(name, RECORDS[name].dtypes))
    results = mg.compile(lambda: [case.call(*inputs) for case, inputs, _, _ in drawn])()
    for result, (case, inputs, _, note) in zip(results, drawn, strict=True):
        eager = as_list(case.call(*inputs))
        assert [y.meta for y in as_list(result)] == [y.meta for y in eager], note
        check(name, result, eager, note)


@differentiable_ops
@NOT_ON_XPU
def test_first_and_second_gradients(name, device):
    for case, inputs, _, note in samples(name, [d for d in RECORDS[name].dtypes if d in (mg.float64, mg.complex128)]):
        function, leaves = real_form(case, inputs)

        def gradient_of_square(*leaves, function=function):
            """Squaring makes the upstream gradient depend on the inputs too."""
            return input_gradients([y * y + y for y in function(*leaves)], leaves, create_graph=True)

        assert mg.gradcheck(function, leaves), note
        assert mg.gradcheck(gradient_of_square, leaves, atol=1e-4), note


IN_FLOAT32 = [name for name, r in RECORDS.items() if r.differentiable and mg.float32 in r.dtypes]


@ON_XPU
@pytest.mark.parametrize("name", [name for name in IN_FLOAT32 if "complex" not in name])  # which fall back
@pytest.mark.slow
def test_strict_float32_gradients_equal_the_cpus_float64(name, device, mode):
    """First and second ones. The test above checks the CPU's by finite differences."""

    def derivatives(function, leaves):
        first = input_gradients([y * y + y for y in function(*leaves)], leaves, create_graph=True)
        taped = [g for g in first if g.requires_grad]
        return [g.detach() for g in first + input_gradients(taped, leaves)]

    for case, inputs, _, note in samples(name, [mg.float32]):
        with mg.device("cpu"):
            on_cpu = [x.cpu().double() if x.dtype is mg.float32 else x.cpu() for x in inputs]
            expected = derivatives(*real_form(case, on_cpu))
        with mg.strict(name != "cast"):  # whose record casts to complex128; test_xpu.py has the casts that it can do
            form = real_form(case, inputs)
            found = mode(lambda form=form: derivatives(*form))()
        for g, exact in zip(found, expected, strict=True):
            assert (g.dtype, g.device) == (mg.float32, device)
            assert_close(g, exact, 5e-5 * max(1, np.abs(array(exact)).max(initial=0)) ** 0.5, note)


@every_op
def test_listed_dtypes(name):
    """`minigrad devices --ops` shows them. An op never computes in another: it refuses, or casts first."""
    listed, tested = set(OPS[name].dtypes), set(RECORDS[name].dtypes)
    assert listed >= tested or name in ("sum", "uniform")
    for dtype in set(every_dtype.ALL) - listed:
        case, inputs, _, _ = next(samples(name, [dtype]))
        with watching() as seen, contextlib.suppress(TypeError, ValueError):
            case.call(*inputs)
        assert all(set(ruling_dtypes(x.inputs, {})) <= listed for x, _ in seen if x.op == name), dtype


@differentiable_ops
@pytest.mark.slow
def test_compiled_gradients(name, device):
    dtypes = [d for d in RECORDS[name].dtypes if d in (mg.float32, mg.bfloat16, mg.complex64)]
    forms = [(*real_form(case, inputs), note) for case, inputs, _, note in samples(name, dtypes)]

    def all_gradients():
        return [input_gradients(function(*leaves), leaves) for function, leaves, _ in forms]

    for compiled, eager, (_, leaves, note) in zip(mg.compile(all_gradients)(), all_gradients(), forms, strict=True):
        assert [g.meta for g in eager] == [x.meta for x in leaves], note
        check(name, compiled, eager, note)


def stored_transposed(x):
    return x.T.clone(), lambda stored: stored.T


def stored_with_gaps(x):
    """Every second element of a longer buffer, starting at an odd one."""
    return mg.stack([x, x], -1), lambda stored: stored[..., 1]


def stored_once(x):
    """The first row, with stride 0."""
    return (x[:1] if x.ndim else x).clone(), lambda stored: stored.expand(x.shape)


@every_op
@pytest.mark.slow
def test_strided_inputs_and_gradients(name, device, mode):
    record, jobs = RECORDS[name], []
    for case, inputs, _, note in samples(name, [mg.float32 if mg.float32 in record.dtypes else record.dtypes[0]]):
        for layout in (stored_transposed, stored_with_gaps, stored_once):
            keeps_values = layout is not stored_once
            chosen = [layout if isinstance(spec, X) or keeps_values else stored_transposed for spec in case.inputs]
            stored = [store(x) for store, x in zip(chosen, inputs, strict=True)]
            jobs.append((case, stored, layout, f"{note}, {layout.__name__}"))

    def run(case, stored, layout, arrange):
        inputs = [arrange(restore(x)).detach() for x, restore in stored]
        leaves = [x.requires_grad_() for x in inputs if record.differentiable and x.dtype.is_floating_point]
        results = as_list(case.call(*inputs))
        taped = [y for y in results if y.requires_grad]
        upstream = [arrange(restore(g)) for g, restore in (layout(uneven(y)) for y in taped)]
        found = mg.autograd.grad(taped, leaves, upstream, allow_unused=True) if taped else ()
        return [y.detach() for y in results] + [g for g in found if g is not None]

    strided = mode(lambda: [run(*job[:3], lambda x: x) for job in jobs])()
    for results, job in zip(strided, jobs, strict=True):
        check(name, results, run(*job[:3], mg.clone), job[3])


@every_op
def test_errors(name, device, mode):
    for exception, words, call in RECORDS[name].errors:
        with pytest.raises(exception, match=words):
            as_list(mode(call)())[0].numpy()
