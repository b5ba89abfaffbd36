"""`python -m benchmarks` times the named cases; `python -m benchmarks.report` makes the performance page."""

# Each module here has `cases()`, which yields `benchmarks.case.Case`s.
SUITES = [
    "benchmarks.delta_rule",
    "benchmarks.block",
    "benchmarks.paged",
    "benchmarks.weights",
    "benchmarks.weight_formats",
    "benchmarks.experts",
    "benchmarks.moba",
    "benchmarks.paged_moba",
    "benchmarks.kv_formats",
    "benchmarks.models",
    "benchmarks.other_shapes",
    "benchmarks.triton_kernels",
    "benchmarks.float32",
]
