"""What the jit must see before a program can patch it, as in `Tensor.exp = ...`.

The rest of the jit is imported when it is first needed. By then a patch would look like the original, so
`import minigrad` imports this file, and with it the lists in `allowed`.
"""

from minigrad.core.tensor import Tensor
from minigrad.jit.proof import allowed  # noqa: F401

OWN_METHODS = (*vars(Tensor).values(),)
METHODS = {name: x for base in reversed(Tensor.__mro__[:-1]) for name, x in vars(base).items()}
