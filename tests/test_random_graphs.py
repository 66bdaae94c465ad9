"""Compiled equals eager on random programs. MINIGRAD_RANDOM_GRAPHS sets how many."""

import os

import pytest
import random_graphs
from helpers import assert_close

import minigrad as mg


@pytest.mark.parametrize("number", range(int(os.environ.get("MINIGRAD_RANDOM_GRAPHS", "60"))))
def test_compiled_equals_eager(device, number):
    dtype, tolerance = (mg.float32, 5e-4) if number % 3 == 0 or device == "xpu" else (mg.float64, 1e-9)

    def history(wrap):
        function, arguments, state = random_graphs.make(number, dtype)
        function = wrap(function)
        return [y for _ in range(2) for y in (*function(*arguments), *(x.clone() for x in state))]

    for compiled, eager in zip(history(mg.compile), history(lambda function: function), strict=True):
        assert_close(compiled, eager, tolerance)
