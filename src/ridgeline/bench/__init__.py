"""`ridgeline bench`: the suites, their reports, the GPU tuner and the export of solutions."""
