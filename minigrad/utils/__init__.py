"""`mg.utils.data` and `mg.utils.checkpoint`, under PyTorch's names."""
