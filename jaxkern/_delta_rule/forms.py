"""Puts the delta rule's kernels and its XLA form behind the shared transform rules."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap

from jaxkern._common import dispatch, transforms
from jaxkern._common.layout import Layout
from jaxkern._delta_rule import batches, sequences, xla
from jaxkern._delta_rule.batches import Batch
from jaxkern._delta_rule.config import DeltaRuleConfig
from jaxkern._flash.scale import Scale

# For `jax.checkpoint_policies.save_only_these_names`: what spares the backward a second run of the forward kernels.
DELTA_RULE_RESIDUALS = "jaxkern_delta_rule_residuals"

_TOKENS = {"q": "B . h .", "k": "B . h .", "v": "B . h .", "g": "B . h ...", "beta": "B . h"}
_DENSE = Layout(
    inputs={"scale": ".", **_TOKENS, "state": "B h . .", "segment_ids": "B ."},
    outputs=("B . h .", "B h . ."),
    residuals=("B h ...",),
    differentiable=(*_TOKENS, "state"),
)
# Here `B` holds the axes of `vmap` alone.
_RAGGED = Layout(
    inputs={"scale": ".", **_TOKENS, "pool": "B . h . ."}
    | dict.fromkeys(("cu_seqlens", "read_slots", "slots", "save_slots"), "B ."),
    outputs=("B . h .", "B . h . ."),
    residuals=("B h ...",),
    differentiable=(*_TOKENS, "pool"),
)


@dataclasses.dataclass(frozen=True)
class Options:
    choice: dispatch.Choice
    scale: Scale  # An array only inside a form.
    normalize_qk: bool
    config: DeltaRuleConfig

    def bind(self, f: Callable[..., Any], **more: Any) -> Callable[..., Any]:
        return functools.partial(f, scale=self.scale, normalize_qk=self.normalize_qk, **more)


def _with_scale(
    form: Callable[..., tuple], options: Options, *static: Any, launches: bool = True
) -> Callable[..., tuple]:
    """`form(options, *static, ...)` for a layout's inputs. The first, a traced scale or None, goes into the options."""

    def run(scale: Array | None, *args: Any, **more: Any) -> tuple:
        if scale is None:
            return form(options, *static, *args, **more)
        scaled = lambda scale, *args: form(dataclasses.replace(options, scale=scale), *static, *args, **more)
        # A launch has one scale. Only a `vmap` over it gets this far.
        return (sequential_vmap(scaled) if launches else scaled)(scale, *args)

    return run


def _kernels(options: Options) -> ModuleType:
    """Imported late, since Triton may be missing."""
    return importlib.import_module(f"jaxkern._delta_rule.{options.choice.implementation}")


@functools.partial(jax.jit, static_argnums=0)
def gated_delta_rule(options: Options, *args: Array | None) -> tuple[Array, Array]:
    """`args` are the inputs of `_DENSE`, checked."""

    def forward(options: Options, *args: Array | None, keep: bool) -> tuple:
        out, state, residuals = options.bind(_kernels(options).forward, config=options.config)(*args, keep=keep)
        return (out, state, residuals) if keep else (out, state)

    def backward(options: Options, *args: Any) -> tuple:
        return options.bind(_kernels(options).backward, config=options.config)(*args)

    def portable(options: Options, *args: Array | None) -> tuple:
        return options.bind(xla.dense)(*args)

    passes = _with_scale(forward, options), _with_scale(backward, options)
    return dispatch.run(
        options.choice,
        functools.partial(transforms.kernel_with_vjp, *passes, _DENSE, name=DELTA_RULE_RESIDUALS),
        functools.partial(transforms.portable, _with_scale(portable, options, launches=False), _DENSE),
        *args,
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def ragged_gated_delta_rule(options: Options, max_seqlen: int | None, *args: Array | None) -> tuple[Array, Array]:
    """`args` are the inputs of `_RAGGED`, checked."""

    def portable(options: Options, *args: Array | None) -> tuple:
        return batches.as_one(options.bind(xla.ragged, max_seqlen=max_seqlen), *args)

    forward = _with_scale(_ragged_forward, options, max_seqlen)
    if args[-1] is None:
        backward = _with_scale(_ragged_backward, options, max_seqlen)
        kernels = functools.partial(transforms.kernel_with_vjp, forward, backward, name=DELTA_RULE_RESIDUALS)
    else:
        kernels = functools.partial(transforms.kernel, forward, name=f"{options.choice.operation} with save_slots")
    return dispatch.run(
        options.choice,
        functools.partial(kernels, _RAGGED),
        functools.partial(transforms.portable, _with_scale(portable, options, launches=False), _RAGGED),
        *args,
    )


def _longest(x: Batch, max_seqlen: int | None) -> int:
    return min(x.q.shape[1], max_seqlen or x.q.shape[1])


def _ragged_forward(options: Options, max_seqlen: int | None, *args: Any, keep: bool = False) -> tuple:
    """Only the recurrent form has a state for each token, so it takes the sequences that save, and all short ones."""
    x = Batch(*args)
    longest = _longest(x, max_seqlen)
    by_token, by_chunk = functools.partial(_by_token, options, longest), functools.partial(_by_chunk, options, longest)
    short = sequences.is_recurrent(options.config, longest)
    if x.saves is None:
        return by_token(x) if short and not keep else by_chunk(x, keep)
    if short or longest <= sequences.CHUNK:
        return by_token(x)
    out, pool = by_chunk(x._replace(writes=jnp.where(x.saving, -1, x.writes), saves=None), False)
    return by_token(x._replace(pool=pool, writes=jnp.where(x.saving, x.writes, -1)), out)


def _by_token(options: Options, longest: int, x: Batch, onto: Array | None = None) -> tuple:
    """`onto` is the output of the call's other sequences, which is zero at these ones' tokens."""
    decode = options.bind(_kernels(options).decode, config=options.config)
    if options.choice.implementation == "triton":
        out, pool = batches.as_one(decode, *x)
        return out if onto is None else out + onto, pool
    run = lambda x: decode(*x, longest=longest, onto=onto)
    if sequences.in_whole_windows(x.pool):
        return run(x)
    obstacle = "to read a 16-bit pool, the kernel needs K to be 64, 128 or 256, and V a multiple of 64"
    dispatch.falls_back(options.choice.operation, "copies of the states", obstacle)
    return batches.through_float32(run, x)


def _by_chunk(options: Options, longest: int, x: Batch, keep: bool) -> tuple:
    def run(x: Batch) -> tuple:
        ragged = options.bind(_kernels(options).ragged, rows=len(x.q), longest=longest, config=options.config)
        out, pool, kept = batches.as_one(functools.partial(ragged, keep=keep), *x)
        by_row = lambda a: a.reshape(a.shape[1], len(x.q), -1, *a.shape[3:]).swapaxes(0, 1)
        return (out, pool, jax.tree.map(by_row, kept)) if keep else (out, pool)

    if x.pool.dtype.itemsize == 4 or options.choice.implementation == "triton":
        return run(x)
    dispatch.in_xla(options.choice.operation, "copies of the states", "the chunked kernels read and write float32")
    return batches.through_float32(run, x)


def _ragged_backward(options: Options, max_seqlen: int | None, *args: Any) -> tuple:
    *inputs, kept, dout, dpool = args
    x, join = Batch(*inputs), lambda a: a.reshape(-1, *a.shape[2:])
    kept = jax.tree.map(lambda a: a.swapaxes(0, 1).reshape(1, a.shape[1], -1, *a.shape[3:]), kept)
    backward = options.bind(_kernels(options).ragged_backward, rows=len(x.q), longest=_longest(x, max_seqlen))
    dlast = x.take(dpool, x.writes)
    *tokens, dfirst = backward(*x.joined(), kept, join(dout), join(dlast), config=options.config)
    tokens = [dx.reshape(a.shape) for dx, a in zip(tokens, x[:5], strict=True)]
    return *tokens, batches.pool_gradient(x, dpool, dfirst.reshape(dlast.shape))
