"""Every public method of Tensor and every function of `mg` has a docstring, and shows its true parameters."""

import inspect
import re

import pytest

import minigrad as mg

METHODS = {name: getattr(mg.Tensor, name) for name in dir(mg.Tensor) if not name.startswith("_")}
FUNCTIONS = {name: x for name in mg.__all__ if callable(x := getattr(mg, name))}
# These pass their keywords on: to the op that they are asked about, or to the fields of an op.
PASS_THEM_ON = {"which_kernel", "register_op"}


@pytest.mark.parametrize("found", [METHODS, FUNCTIONS], ids=["Tensor", "mg"])
def test_docstrings(found):
    assert len(found) > 200
    assert [name for name, x in found.items() if not (x.__doc__ or "").strip()] == []


@pytest.mark.parametrize("found", [METHODS, FUNCTIONS], ids=["Tensor", "mg"])
def test_no_signature_is_a_stand_in(found):
    def stands_in(function):
        return any(re.match(r"\*args|\*\*", str(x)) for x in inspect.signature(function).parameters.values())

    assert {name for name, x in found.items() if inspect.isroutine(x) and stands_in(x)} <= PASS_THEM_ON


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (mg.Tensor.exp_, "self"),
        (mg.Tensor.add_, "self other alpha"),
        (mg.Tensor.unsqueeze_, "self dim"),
        (mg.ones(1).scatter_add_, "dim index src"),
        (mg.maximum, "input other"),
        (mg.narrow, "input dim start length"),
        (mg.eye, "n m dtype device requires_grad pin_memory"),
        (mg.full_like, "input fill_value dtype device requires_grad pin_memory memory_format"),
    ],
)
def test_a_generated_form_has_the_parameters_of_its_definition(function, names):
    assert [*inspect.signature(function).parameters] == names.split()


def test_numpys_names_for_dim_and_keepdim():
    x = mg.arange(6.0).reshape(2, 3)
    for name in ("sum", "mean", "amax", "var"):
        assert mg.equal(getattr(x, name)(axis=1, keepdims=True), getattr(mg, name)(x, dim=1, keepdim=True))
        for both in ({"dim": 0, "axis": 1}, {"keepdim": True, "keepdims": False}):
            with pytest.raises(TypeError, match="got both"):
                getattr(x, name)(**both)
    assert x.size(axis=1) == 3


def test_pythons_own_errors_name_tensor():
    with pytest.raises(TypeError, match=r"Tensor\.sum\(\) got an unexpected keyword"):
        mg.ones(1).sum(out=None)
