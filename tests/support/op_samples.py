"""Drawing the inputs of an op's record, and checking results against the record's reference."""

import zlib

import numpy as np
from helpers import TOLERANCE, array, as_list, assert_close
from op_records import RECORDS, X

import minigrad as mg


def draw(spec, dtype, random):
    if not isinstance(spec, X):
        return mg.tensor(spec)
    values = random.uniform(spec.low, spec.high, spec.shape)
    if dtype.is_complex:
        values = values + 1j * random.uniform(spec.low, spec.high, spec.shape)
    elif not dtype.is_floating_point:
        values = values > 0 if dtype is mg.bool else np.rint(2 * np.abs(values) + 1) * np.sign(values)
        values = np.abs(values) if dtype is mg.uint8 else values
    return mg.tensor(np.asarray(values), dtype)


def samples(name, dtypes):
    random = np.random.default_rng(zlib.crc32(name.encode()))
    for dtype in dtypes:
        for number, case in enumerate(RECORDS[name].cases):
            yield case, [draw(spec, dtype, random) for spec in case.inputs], dtype, f"case {number}, {dtype}"


def expected_of(case, inputs):
    with np.errstate(all="ignore"):
        return as_list(case.reference(*map(array, inputs)))


def check(name, results, expected, note):
    for result, wanted in zip(as_list(results), as_list(expected), strict=True):
        assert_close(result, wanted, TOLERANCE.get(result.dtype, RECORDS[name].floor) * RECORDS[name].slack, note)
