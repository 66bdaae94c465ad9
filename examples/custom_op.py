"""A new differentiable op, with a kernel in C, one in CUDA and one for the XPU.

softcap(x) = cap * tanh(x / cap) keeps logits inside (-cap, cap) without cutting off their gradient.

    python examples/custom_op.py [cuda | xpu]
"""

import sys

import numpy as np

import minigrad as mg

# The op. From here on it works in mg.compile, in profiles and on every device; on the XPU, through the CPU.


def infer_meta(x: mg.Meta, *, cap: float = 30.0) -> mg.Meta:
    if not (x.dtype.is_floating_point and cap > 0):
        raise ValueError(f"softcap: expected a floating-point tensor and a positive cap, got {x} and {cap}")
    return x


softcap = mg.register_op(
    "softcap",
    infer_meta=infer_meta,
    forward=lambda xp, x, *, cap: cap * xp.tanh(x / cap),
    backward=lambda ctx, g: g * (1 - (ctx.outputs[0] / ctx.attrs["cap"]) ** 2),
    saves="outputs",
)

# Its kernels.

C = """
void softcap(const float* x, float* y, int64_t n, float cap, int thread, int threads) {
  for (int64_t i = n * thread / threads; i < n * (thread + 1) / threads; i++) y[i] = cap * tanhf(x[i] / cap);
}
"""

CUDA = """
__global__ void softcap(const T* x, T* y, int64_t n, float cap) {
  const int64_t i = (int64_t)blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = T_write(cap * tanhf(T_read(x[i]) / cap));
}
"""


def arguments(x, y, *, cap):
    return [x, y, x.numel, cap]


def softcap_on_cores(cores, x, y, *, cap):
    for tile in cores.tiles(x.shape, cores.room(x, y)):
        tile.store(y, cap * np.tanh(tile.load(x) / cap))


UP_TO_FLOAT32 = [mg.float32, mg.float16, mg.bfloat16]
KERNELS = {
    "cpu": mg.register_kernel(softcap, "cpu", mg.CSource(C, "softcap", arguments, parallel=True), dtypes=[mg.float32]),
    "cuda": mg.register_kernel(softcap, "cuda", mg.CudaSource(CUDA, "softcap", arguments), dtypes=UP_TO_FLOAT32),
    "xpu": mg.register_kernel(softcap, "xpu", mg.xpu.CoreProgram(softcap_on_cores), dtypes=UP_TO_FLOAT32),
}


def main(device: str) -> None:
    mg.manual_seed(0)
    x = mg.randn(64, 300) * 10

    print(mg.which_kernel(softcap, x), mg.which_kernel(softcap, mg.ones(3, dtype=mg.float64)), sep="\n")
    assert mg.which_kernel(softcap, x).kernel is KERNELS[device]

    for check, note in mg.opcheck(softcap, (x,), {"cap": 5.0}, reference=lambda x, cap: cap * np.tanh(x / cap)).items():
        print(f"{check:>9}: {note}")
    if device != "cpu":
        mg.opcheck(softcap, (x.bfloat16(),))

    weight = (mg.randn(300, 10) * 0.1).requires_grad_()
    targets, optimizer = mg.randint(10, (64,)), mg.optim.Adam([weight], lr=0.01)

    @mg.compile
    def step() -> mg.Tensor:
        loss = mg.nn.functional.cross_entropy(softcap(x @ weight, cap=5.0), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    with mg.strict():
        losses = [step().item() for _ in range(30)]
        with mg.profile() as p:
            step()
    print(f"\nThe loss fell from {losses[0]:.2f} to {losses[-1]:.2f}. One step:\n{p}")
    assert losses[-1] < losses[0] / 2
    assert p.kernels["softcap"].launches == 1
    assert step.explain().host_calls == 0  # the kernel is part of the step; on a GPU, of its CUDA graph
    with mg.disable_kernels(softcap):
        assert step.explain().host_calls == 1


if __name__ == "__main__":
    with mg.device(sys.argv[1] if sys.argv[1:] else "cpu") as chosen:
        main(chosen.type)
