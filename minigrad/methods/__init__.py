"""The methods of Tensor that autograd does not need. Importing this package adds them to the class."""

from minigrad.methods.basic import Basic
from minigrad.methods.torch_methods import TorchMethods


class Methods(Basic, TorchMethods):
    """All of them, as a type checker sees them."""
