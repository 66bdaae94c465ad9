"""Every kind of CUDA kernel compiles with NVRTC. This needs no GPU."""

import dataclasses
import re

import pytest
import random_graphs
from helpers import awkwardly_named, schedule_of
from op_records import RECORDS
from op_samples import samples
from user_kernels import source

import minigrad as mg
from minigrad.compiler.backend import Batch
from minigrad.core.dispatch import apply
from minigrad.core.switches import modes
from minigrad.devices.cache import read_source
from minigrad.devices.common.planned import Job
from minigrad.devices.cuda import driver, nvrtc
from minigrad.devices.cuda.entry import EntryPoint
from minigrad.devices.cuda.launch import CudaKernel
from minigrad.devices.kernels import attention_cuda, casts, columns, rows
from minigrad.models import Transformer
from minigrad.nn import functional as F
from minigrad.plugins.devices import known_device
from minigrad.training import recipe

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("has_nvrtc")]


@pytest.fixture
def launches(monkeypatch):
    """Collects what CUDA kernels would launch, and starts nothing."""
    found = []
    monkeypatch.setattr(CudaKernel, "load", lambda self, job: found.extend(job.launches) or (lambda addresses: None))
    monkeypatch.setattr(driver, "fault_address", lambda: 0)
    return found


def assert_compiles(reports, architecture="sm_90"):
    """Compiles the entry points just as a GPU would be given them, batched ones included."""
    launches = [launch for report in reports for launch in schedule_of(report.on("cuda")).launches]
    entries = dict.fromkeys(EntryPoint.of(launch) for launch in launches if isinstance(launch, Batch))
    text = "\n\n".join(entry.source(f"kernel{i}") for i, entry in enumerate(entries))
    assert f"kernel{len(entries) - 1}".encode() in nvrtc.compile_kernels(text, architecture).read_bytes()


def test_no_load_can_move_before_the_wait_for_earlier_kernels(monkeypatch):
    """A load that counts as a constant's (`ld.global.nc`) may be made at any time."""
    call = nvrtc._call
    monkeypatch.setattr(nvrtc, "_call", lambda name, *args: call(name.replace("CUBIN", "PTX"), *args))
    (launch,) = schedule_of(mg.compile(lambda x, y: x.softmax(1) * y).explain(*mg.ones(2, 8, 64)).on("cuda")).launches
    text = "\n".join([read_source("cuda/prelude.cuh"), read_source("scalar.h"), EntryPoint.of(launch).source("k")])

    def ptx(text):
        return nvrtc._compile(text, ("--gpu-architecture=sm_90", *nvrtc._OPTIONS)).decode()

    assert "ld.global.nc" in ptx(re.sub(r"mg_awaited(\(b\d)", r"\1", text))
    assert "ld.global.nc" not in ptx(text) and ptx(text).index("griddepcontrol.wait") < ptx(text).index("ld.global")


def test_the_source_in_a_report_compiles():
    assert b"kernel0" in nvrtc.compile_kernels(awkwardly_named().on("cuda").source(), "sm_90").read_bytes()


@pytest.mark.parametrize(("summed", "unit"), [("uint64_t", 1), ("float", 16), ("double", 8)])
def test_rows(summed, unit):
    source = rows._source(f"typedef {summed} T;", unit)
    assert b"add_rows_in_order" in nvrtc.compile_kernels(source.text, "sm_90").read_bytes()


def test_eager_modes_column_sums_and_casts():
    sums = columns.source(mg.bfloat16, mg.float32, True), columns.source(mg.float16, mg.float16, False)
    for each in (*sums, columns.source(mg.float64, mg.float64, True)):
        assert b"sum_columns" in nvrtc.compile_kernels(each.text, "sm_90").read_bytes()
    for each in [casts.source(mg.float32, mg.bfloat16), casts.source(mg.int32, mg.int32)]:
        assert b"cast_all" in nvrtc.compile_kernels(each.text, "sm_75").read_bytes()


@pytest.mark.parametrize(("architecture", "dtypes"), [("sm_90", slice(None)), ("sm_75", slice(1))])
def test_hand_written_kernels(architecture, dtypes, launches, registries, monkeypatch):
    """Plans each record's calls as a GPU would, and compiles what they would launch."""
    cpu, kernels = mg.device("cpu"), {}
    for name, (kernel, *_) in known_device("cuda").kernels.items():
        if isinstance(kernel, CudaKernel) and kernel.name == "built-in CUDA" and kernel.in_eager:
            kernels[name] = [dataclasses.replace(kernel, device=cpu)]
    monkeypatch.setattr(cpu, "kernels", kernels)
    modes.kernels_changed()
    for name in cpu.kernels:
        for case, inputs, _, _ in samples(name, RECORDS[name].dtypes[dtypes]):
            case.call(*inputs)
    x = mg.ones(1, 2, 4, 64)
    mg.rope(x), x.clip(0, 1), mg.partial_concat([x[0, 0]] * 1000)  # aligned, and with the most parameters
    F.weight_only_linear(x[0, 0, 0], mg.ones(2, 32, dtype=mg.uint8), mg.ones(2, 2))
    apply("cached_attention", x, x, x, mg.tensor([[0, 1]]), scale=1.0)
    assert len({launch.function for launch in launches}) == 10
    for each, function in {(launch.source, launch.function) for launch in launches}:
        assert function.encode() in nvrtc.compile_kernels(each.text, architecture).read_bytes()


@pytest.mark.parametrize(
    ("capability", "width", "dropout", "dtype", "mask_dtype"),
    [(90, 64, 0.0, mg.bfloat16, mg.bool), (80, 24, 0.1, mg.bfloat16, None), (80, 20, 0.0, mg.float32, mg.float32)],
)
def test_attention(capability, width, dropout, dtype, mask_dtype, monkeypatch):
    monkeypatch.setattr(driver, "capability", lambda: capability)
    x, meta = mg.zeros(2, 100, width, dtype=dtype, device="meta").meta, mg.device("meta")
    launches = []
    for inputs, outputs in ((3, 2), (7, 3)):
        job = Job(meta)
        mask = mask_dtype and job.window(mg.Meta((100, 100), mask_dtype, meta))
        job.inputs, job.outputs = [job.window(x)] * inputs + [mask, None], [job.window(x)] * outputs
        job.scratch = lambda nbytes, job=job: job.window(x)
        launches += attention_cuda.plan_cuda(job, causal=True, scale=1.0, dropout=dropout)
    survey = ["attention_survey"] if mask_dtype else []
    assert [x.function for x in launches] == [*survey, "attention", *survey, "attention_dq", "attention_dk_dv"]
    for launch in launches:
        binary = nvrtc.compile_kernels(launch.source.text, driver.architecture()).read_bytes()
        assert launch.function.encode() in binary


def test_a_users_kernel(launches, registries, monkeypatch):
    """As above. The compiler checks the call, so a pointer of the wrong type does not compile."""
    monkeypatch.setattr(CudaKernel, "device_type", "cpu")
    kernel = source("cuda", "const T** xs, float* y, float a", "y[i] = a * xs[1][i];", lambda x, y: [1, [x, x], y, 0.5])
    mg.register_kernel("exp", "cpu", kernel)
    mg.ones(300).exp(), mg.ones(3).double().exp()
    assert (launches[0].blocks, launches[0].threads) == ((2,), (256,))
    assert b"mg_entry" in nvrtc.compile_kernels(launches[0].source.text, "sm_90").read_bytes()
    with pytest.raises(RuntimeError, match='"double \\*" is incompatible'):
        nvrtc.compile_kernels(launches[1].source.text, "sm_90")


def test_an_error_carries_the_log():
    with pytest.raises(RuntimeError, match="no_such_name"):
        nvrtc.compile_kernels("__global__ void f() { no_such_name(); }", "sm_90")


@pytest.mark.parametrize(
    ("preset", "dropout", "architecture"),
    [*((preset, 0.0, "sm_90") for preset in recipe.PRESETS), ("micro", 0.1, "sm_75")],
)
def test_reference_step(preset, dropout, architecture):
    sizes = dataclasses.replace(recipe.PRESETS[preset], dropout=dropout)
    with mg.device("meta"):
        model = Transformer(sizes.config(32_000 if preset == "small" else 65))
        step = recipe.make_step(model, recipe.make_optimizer(model, sizes.lr), half=True)
        batch = (mg.zeros(sizes.batch, sizes.context, dtype=mg.int64) for _ in range(2))
        assert_compiles([mg.compile(step).explain(*batch)], architecture)


def test_every_op_in_every_dtype():
    def report(name):
        drawn = [
            (case, inputs)
            for case, inputs, _, _ in samples(name, RECORDS[name].dtypes)
            if case is RECORDS[name].cases[0]
        ]
        return mg.compile(lambda: [case.call(*inputs) for case, inputs in drawn]).explain()

    assert_compiles(map(report, RECORDS))


def test_random_graphs():
    programs = (random_graphs.make(seed, mg.float32) for seed in range(12))
    assert_compiles(mg.compile(function).explain(*arguments) for function, arguments, _ in programs)
