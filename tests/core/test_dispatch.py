"""The prepared call and the interceptors: a call that is remembered must behave as its first one did."""

import gc
import math
import sys
import threading
import warnings
import weakref

import numpy as np
import pytest

import minigrad as mg
from minigrad.core.dispatch import apply
from minigrad.core.intercept import Interceptor, intercepting
from minigrad.core.op import OPS
from minigrad.core.prepare import MAX_PREPARED
from minigrad.core.switches import modes


def python_calls(function):
    function(), function()
    called = []
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
    try:
        function()
    finally:
        sys.setprofile(None)
    return called[1:]


def test_a_taped_product_takes_few_calls_and_checks_nothing_again():
    a, b = (mg.ones(4, 4, requires_grad=True) for _ in range(2))
    called = python_calls(lambda: a * b)
    assert len(called) <= 12 and "infer_meta" not in called, called


def test_a_new_number_needs_no_new_preparation():
    x = mg.ones(3)
    x * 0.5
    before = len(OPS["mul"].prepared)
    assert [(x * factor)[0].item() for factor in (1.5, -0.25, 3e20)] == [1.5, -0.25, float(np.float32(3e20))]
    assert len(OPS["mul"].prepared) == before


def test_equal_numbers_and_attributes_that_are_not_alike_are_told_apart():
    ids = mg.tensor([1, 2], dtype=mg.int32)
    for _ in range(2):
        assert [(ids * one).dtype for one in (True, 1, 1.0, 1j)] == [mg.int32, mg.int32, mg.float32, mg.complex64]
        assert [math.copysign(1, mg.full((), zero).item()) for zero in (0.0, -0.0)] == [1, -1]
        assert [math.copysign(1, mg.tensor(-1.0).clip(zero).item()) for zero in (0.0, -0.0)] == [1, -1]
        assert (ids // 2).tolist() == [0, 1]
        with pytest.raises(ValueError, match="division by zero"):
            ids // 0
        assert (ids // ids).tolist() == [1, 1]
        with pytest.raises(ValueError, match="division by zero"):
            ids // (ids - 1)


def test_the_modes_and_the_tape_count_at_each_call():
    x, w = mg.ones(2, 2), mg.ones(2, 2, requires_grad=True)
    for _ in range(2):
        assert [(a @ b).requires_grad for a, b in ((x, x), (x, w), (w, x))] == [False, True, True]
        with mg.no_grad():
            assert not (x @ w).requires_grad
        with mg.autocast("cpu"):
            assert (x @ w).dtype is mg.bfloat16
        assert (x @ w).dtype is mg.float32
        assert [(y * 2).is_contiguous() for y in (x, x.T)] == [True, False]


def test_a_kernel_that_comes_or_goes_counts_at_once(registries):
    x = mg.ones(2)
    assert x.neg().tolist() == [-1, -1]
    kernel = mg.register_kernel("neg", "cpu", lambda x: x * 7)
    assert x.neg().tolist() == [7, 7]
    with mg.disable_kernels(kernel):
        assert x.neg().tolist() == [-1, -1]
    kernel.remove()
    assert x.neg().tolist() == [-1, -1]


def test_a_users_condition_is_asked_at_each_call(registries):
    verdicts = [True, False, True]
    mg.register_kernel("neg", "cpu", lambda x: x * 7, accepts=lambda x: verdicts.pop())
    assert [mg.ones(()).neg().item() for _ in range(3)] == [7, -1, 7]


def test_the_table_is_bounded_and_keeps_no_data_alive():
    x = mg.arange(MAX_PREPARED + 100)
    assert [x[i : i + 1].item() for i in range(len(x))] == x.tolist()
    assert len(OPS["slice"].prepared) <= MAX_PREPARED
    array = np.ones(3, np.float32)
    gone = weakref.ref(array)
    y = apply("constant", array=array, meta=mg.ones(3).meta) * 2
    del array
    gc.collect()
    assert gone() is None and y.tolist() == [2, 2, 2]


def test_numpy_neither_warns_nor_loses_the_users_settings():
    with warnings.catch_warnings(action="error"), np.errstate(all="raise"):
        for dtype in (mg.float32, mg.float16, mg.float32):
            assert (mg.ones(1, dtype=dtype) / 0).item() == math.inf
        assert np.geterr()["divide"] == "raise"


class Recorder(Interceptor):
    def __init__(self):
        self.events = []

    def before(self, call, given, inputs):
        self.events.append(("before", call.op.name))

    def recorded(self, node):
        self.events.append(("recorded", node.op.name))

    def after(self, call, inputs, outputs, node):
        self.events.append(("after", call.op.name))


def test_an_interceptor_sees_the_calls_of_its_own_thread_and_block():
    w, recorder = mg.ones(2, requires_grad=True), Recorder()
    with intercepting({Recorder: recorder}):
        w.exp()
        thread = threading.Thread(target=w.sin)
        thread.start(), thread.join()
        with intercepting({Recorder: None}):
            w.cos()
    w.tanh()
    assert recorder.events == [("before", "exp"), ("recorded", "exp"), ("after", "exp")] and not modes.interceptors


def test_interceptors_may_end_in_another_order_than_they_began():
    x, profile = mg.zeros(1), mg.profile()
    with mg.autograd.detect_anomaly():
        profile.__enter__()
    x.log(), x / x
    profile.__exit__(None, None, None)
    x.log()
    assert profile.launches == 2 and not modes.interceptors
