"""Evaluates a solution to a SOL-ExecBench problem.

Three processes take part. The caller's reads the files, keeps the clock and passes messages (`session`). The
`judge` draws inputs, runs the reference and compares. The `contender` alone imports the solution. Those two
exchange tensors through shared memory, the `arena`.
"""
