"""An error that both the tracer and the compiler raise."""


class CompileError(RuntimeError):
    """`mg.compile` cannot do what was asked of it, such as run a function that needs data with `fullgraph=True`."""
