"""The suites in SOL-ExecBench's files: our kernels as solutions, and the cases as problems."""
