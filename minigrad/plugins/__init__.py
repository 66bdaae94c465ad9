"""How ops, kernels, devices and observers plug into the engine, and the checks of what users register."""
