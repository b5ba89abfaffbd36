"""The Triton kernels, on one of each operation's cases. They are left out without the `triton` extra."""

import dataclasses
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from benchmarks import delta_rule, moba, paged, paged_moba
from benchmarks.case import Case, Table
from jaxkern._common import device

TABLE = Table("Triton kernels", "The kernels for GPUs that are not Hoppers, on the inputs of the tables above.")
CHOSEN = (
    "delta_rule/1x32768_16_32/forward/mixed",
    "delta_rule/1x32768_16_32/backward/mixed",
    "delta_rule/decode_64",
    "paged/decode/64x1_kv4096_32_8_d128/page16",
    "paged/prefill/1x4096_kv16384_32_8_d128/page16",
    "attention/4x4096_32_8_d128/forward",
    "attention/4x4096_32_8_d128/backward",
    "moba/65536_128x7/forward",
    "moba/65536_128x7/backward",
    "paged_moba/decode/8x1_kv131072_32_8_d128/bf16",
    "paged_moba/prefill/1x4096_kv131072_32_8_d128/bf16",
)


def _as_on_another_gpu(f: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        seen = dataclasses.replace(device.current(), is_hopper=False)
        with mock.patch.object(device, "current", lambda: seen):
            return f(*args)

    return run


def cases() -> Iterator[Case]:
    if importlib.util.find_spec("jax_triton") is None:
        return
    by_name = {case.name: case for suite in (delta_rule, paged, moba, paged_moba) for case in suite.cases()}
    for case in (by_name[name] for name in CHOSEN if name in by_name):  # An earlier release lacks some.
        label, run = f"{case.table.title}; {case.label}", _as_on_another_gpu(case.run)
        yield dataclasses.replace(case, name=f"triton/{case.name}", table=TABLE, label=label, run=run, peers={})
