"""Reports: which kernel takes a call, and what the compiler made of a function."""
