"""What the CPU and the GPU share. Read `planned`, then `kernel_source` and `arguments`, then a kernel such as clip."""
