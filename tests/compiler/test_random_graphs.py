"""Compiled equals eager on random programs. MINIGRAD_RANDOM_GRAPHS sets how many."""

import os

import pytest
import random_graphs
from helpers import NOT_ON_XPU, assert_close

import minigrad as mg

COUNT = int(os.environ.get("MINIGRAD_RANDOM_GRAPHS", "60"))


@NOT_ON_XPU
@pytest.mark.parametrize("number", range(COUNT))
@pytest.mark.slow
def test_compiled_equals_eager(device, number):
    dtype, tolerance = (mg.float32, 5e-4) if number % 3 == 0 else (mg.float64, 1e-9)

    def history(wrap):
        function, arguments, state = random_graphs.make(number, dtype)
        function = wrap(function)
        return [y for _ in range(2) for y in (*function(*arguments), *(x.clone() for x in state))]

    for compiled, eager in zip(history(mg.compile), history(lambda function: function), strict=True):
        assert_close(compiled, eager, tolerance)


@pytest.mark.parametrize("number", range(COUNT // 2))
def test_the_xpu_equals_the_cpu_in_any_local_memory(number):
    def history(wrap, device):
        with mg.device(device):
            function, arguments, state = random_graphs.make(number, mg.float32)
            return [*wrap(function)(*arguments), *state]

    with mg.xpu.configure(local_bytes=(200, 1000, 8192)[number % 3]), mg.strict():
        found = history(mg.compile, "xpu")
    for y, expected in zip(found, history(lambda function: function, "cpu"), strict=True):
        assert_close(y, expected, 5e-4)
