"""What the ops share on a CPU: a kernel language (`jit`), the matrix core (`matmul`) and `attention`."""
