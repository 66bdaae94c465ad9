"""A small kernel in C or CUDA, written as a user would write it."""

import minigrad as mg


def source(device, parameters, statement, arguments, **options):
    """A kernel that runs `statement` for each i below n. The first parameter is n."""
    if device == "cpu":
        code = f"void step(int n, {parameters}) {{ for (int i = 0; i < n; i++) {{ {statement} }} }}"
        return mg.CSource(code, "step", arguments, **options)  # the C library has a `step` too
    body = f"int i = blockIdx.x * blockDim.x + threadIdx.x; if (i < n) {{ {statement} }}"
    code = f'extern "C" __global__ void __launch_bounds__(256) step(int n, {parameters}) {{ {body} }}'
    return mg.CudaSource(code, "step", arguments, **options)
