"""A kernel's argument struct is filled by name, as the C compiler lays it out, and its plans are remembered."""

import ctypes

import numpy as np
import pytest

import minigrad as mg
from minigrad.devices.common.arguments import filler, pack
from minigrad.devices.cpu import runtime
from minigrad.devices.cpu.launch import CpuKernel

TEXT = """
#define COUNT 3
typedef struct { int64_t size, strides[2]; } Pair;
typedef struct {
  const float *x, *y;  // a comment; with a semicolon
  Pair pairs[COUNT];
  union { float number; int64_t word; };
  double scale;
  int64_t last;
} Example;
double read(const Example* a) { return a->pairs[1].strides[1] + a->pairs[2].size + a->word * a->scale - a->last; }
"""
PAIRS = [{"strides": (2, 3), "size": 1}, {"size": 4, "strides": (5, 600)}]
GOOD = {"last": 7, "scale": 0.5, "word": 80, "pairs": PAIRS, "y": None, "x": 0}


def test_c_finds_each_value_under_its_name():
    read = runtime.load(TEXT).read
    read.restype, words = ctypes.c_double, filler(pack(TEXT, "read", GOOD))([])
    assert read(ctypes.c_void_p(words.buffer_info()[0])) == 600 + 0 + 80 * 0.5 - 7


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({**GOOD, "extra": 1}, "but got last, .*extra"),
        ({name: x for name, x in GOOD.items() if name != "scale"}, "has the fields x, y, pairs, word, scale, last"),
        ({**GOOD, "pairs": PAIRS * 2}, "Example.pairs has 3 elements, but got 4"),
        ({**GOOD, "pairs": [{"size": 1, "strides": (2,)}]}, "Pair.strides has 2 elements, but got 1"),
        ({**GOOD, "last": 0.5}, "integer"),
    ],
)
def test_a_mismatch_with_the_struct_is_an_error(values, message):
    with pytest.raises(TypeError, match=message):
        pack(TEXT, "read", values)


def test_a_field_that_is_not_64_bits_wide_is_an_error():
    with pytest.raises(TypeError, match="cannot pack"):
        pack(TEXT.replace("int64_t last", "int last"), "read", GOOD)


def test_a_prepared_kernel_plans_once_for_each_layout_and_number(monkeypatch):
    jobs, load = [], CpuKernel.load
    monkeypatch.setattr(CpuKernel, "load", lambda self, job: jobs.append(job) or load(self, job))
    x = np.random.default_rng(0).standard_normal((13, 13), np.float32)
    clip = mg.device("cpu").kernels["clip"][0].prepare([mg.tensor(x).meta, 0.0, None], {})
    for given, low in [(x, 0.0), (x.T, 0.0), (x, 0.5)] * 2:
        assert np.array_equal(clip(given, low, None), given.clip(low))
    assert len(jobs) == 3
