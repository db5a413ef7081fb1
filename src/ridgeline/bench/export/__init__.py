"""`ridgeline solution`: our GPU kernels as SOL-ExecBench solutions, and the suites as its problems."""
