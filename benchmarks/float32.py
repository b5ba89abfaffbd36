"""The delta rule, dense attention and MoBA in float32, beside their XLA forms. They need the `triton` extra."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp

import jaxkern
from benchmarks import delta_rule, moba, noise
from benchmarks.case import Case, Table
from jaxkern._common.accuracy import limit

TABLE = Table(
    "float32",
    'The kernels of `implementation="triton"`, beside `implementation="xla"`. The delta rule has mixed '
    "gates. Attention is causal, with batch 2 and 16 heads of 128, and MoBA has 7 blocks of 128.",
)
DELTA_SHAPE = 1, 8192, 16, 32
TOKENS = 4096


def _case(case: Case, label: str, backward: bool, call: Callable[[str], Callable[..., Any]]) -> Case:
    """`call(implementation)` is the function to time."""
    return dataclasses.replace(
        case,
        name=f"float32/{case.name}",
        table=TABLE,
        label=label + ", with backward" * backward,
        run=call("triton"),
        peers={"XLA": call("xla")},
        limit=limit(jnp.float32, gradient=backward),
    )


def _delta_rule(mode: str) -> Case:
    def call(implementation: str) -> Callable[..., Any]:
        f = functools.partial(delta_rule.gated_delta_rule, implementation=implementation)
        return delta_rule.with_backward(f) if mode == "backward" else f

    calls = delta_rule.calls(mode, *DELTA_SHAPE, "mixed", (delta_rule.SIZE, delta_rule.SIZE), "float32")
    case = Case("delta_rule/{}x{}_{}_{}/{}".format(*DELTA_SHAPE, mode), TABLE, "", **calls)
    return _case(case, "Gated delta rule, {} × {}, {}/{}".format(*DELTA_SHAPE), mode == "backward", call)


def _attention(case: Case, title: str, f: Callable[..., Any], backward: bool) -> Case:
    """The inputs are drawn afresh, since bfloat16 values would leave two of each operand's three terms zero."""
    inputs = lambda: tuple(noise.normal(seed, 2, TOKENS, 16, 128) for seed in range(4))
    call = lambda how: functools.partial(moba.run, functools.partial(f, implementation=how), backward)
    return _case(dataclasses.replace(case, inputs=inputs), f"{title}, {TOKENS // 1024}K", backward, call)


def cases() -> Iterator[Case]:
    if importlib.util.find_spec("jax_triton") is None:
        return
    by_name = {case.name: case for case in moba.cases()}
    sparse = functools.partial(jaxkern.moba_attention, block_size=128, top_k=7)
    yield from map(_delta_rule, moba.PASSES)
    for name, title, f in (
        (f"attention/{TOKENS}", "Attention", jaxkern.attention),
        (f"moba/{TOKENS}_128x7", "MoBA", sparse),
    ):
        yield from (_attention(by_name[f"{name}/{mode}"], title, f, mode == "backward") for mode in moba.PASSES)
