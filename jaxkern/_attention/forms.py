"""The arrays of a call to dense attention or MoBA, and how its XLA form or its kernels are run on them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._attention import heads
from jaxkern._attention.spans import Spans
from jaxkern._common import checks, dispatch, transforms, triton_support
from jaxkern._common.floats import wide_dtype
from jaxkern._common.layout import Layout
from jaxkern._flash.key_tile import Queries
from jaxkern._flash.scale import Scale, checked_scale, scale_input, split_scale

ATTENTION_RESIDUALS = "attention_residuals"

TOKENS = "B . h ."
RESULTS = TOKENS, "B . h"
INPUTS = {
    **{"q": TOKENS, "k": TOKENS, "v": TOKENS, "segment_ids": "B .", "kv_lens": "B"},
    **{"blocks": TOKENS, "scale": "B", "sinks": "B h"},
}
_LAYOUT = Layout(INPUTS, outputs=RESULTS, residuals=RESULTS, differentiable=("q", "k", "v", "sinks"))


class Inputs(NamedTuple):
    """The arrays of one call. `scale` and `sinks` have no batch axes until `batched` gives them."""

    q: jax.Array
    k: jax.Array
    v: Any  # None for routing.
    segment_ids: jax.Array | None
    kv_lens: jax.Array | None
    blocks: Any = None  # MoBA's selection.
    scale: Any = None  # Unless it is static.
    sinks: Any = None

    @staticmethod
    def checked(
        shapes: checks.Shapes, q: Any, k: Any, segment_ids: Any, kv_lens: Any, *, causal: bool = True
    ) -> "Inputs":
        """The arrays that every call has."""
        q, k = shapes.floats("q", q, "*B Tq Hq D"), shapes.floats("k", k, "*B T Hkv D")
        if not shapes["Hkv"] or shapes["Hq"] % shapes["Hkv"]:
            raise ValueError(f"q has {shapes['Hq']} heads; it should have a multiple of k's {shapes['Hkv']}")
        if shapes["Tq"] > shapes["T"] and (causal or segment_ids is not None):
            why = "in causal attention" if causal else "with segment_ids"
            raise ValueError(f"q has {shapes['Tq']} tokens; it should have no more than k's {shapes['T']} {why}")
        if not shapes["D"]:
            raise ValueError(f"q has shape {q.shape}; its head size should be at least 1")
        ids = None if segment_ids is None else shapes.segment_ids("segment_ids", segment_ids, "*B T")
        if ids is not None and jnp.issubdtype(segment_ids.dtype, jnp.unsignedinteger):
            ids = ids.astype(jnp.uint32)  # The type tells `Spans` that there is no padding to clear.
        return Inputs(q, k, None, ids, None if kv_lens is None else shapes.indices("kv_lens", kv_lens, "*B"))

    def with_scale(self, scale: Any) -> tuple["Inputs", float | None]:
        """Takes in a traced `scale=`, or returns a static one."""
        scale = checked_scale(self.q, scale)
        return (self, scale) if isinstance(scale, float) else (self._replace(scale=scale), None)

    def scale_or(self, static: float | None) -> Scale:
        return self.scale if static is None else static

    def batched(self) -> "Inputs":
        spread = lambda x: None if x is None else jnp.broadcast_to(x, self.q.shape[:-3] + x.shape)
        return self._replace(scale=spread(self.scale), sinks=spread(self.sinks))

    def spans(self, causal: bool = True, window: int | None = None) -> Spans:
        return Spans.of(self.q, self.k, self.segment_ids, self.kv_lens, causal, window)


def choose(
    operation: str, implementation: Any, inputs: Inputs, obstacle: str | None = None, *, dense: bool = False
) -> dispatch.Choice:
    """`obstacle` stands in the way of both kinds of kernel."""
    dims = inputs.q.shape[-1], (inputs.q if inputs.v is None else inputs.v).shape[-1]
    shared = dispatch.needs_16_bits_or_triton(implementation, inputs.q, max(dims)) or obstacle
    triton = [shared or triton_support.too_wide(max(dims))]
    choice = dispatch.choose(operation, implementation, shared or heads.obstacle(max(dims)), triton=triton)
    if padding := heads.padding(choice, *dims, dense=dense):
        dispatch.in_xla(operation, "padding of the heads", padding)
    return choice


def run(
    choice: dispatch.Choice,
    inputs: Inputs,
    scale: float | None,
    *,
    portable: Callable[[Inputs, Scale], tuple],
    forward: Callable[[Inputs, Scale], tuple],
    backward: Callable[[Inputs, Scale, Queries], tuple],
    dense: bool = False,
) -> tuple:
    """`(out, lse)` by the chosen form. The forms see one batch axis, and `backward` gives dq, dk, dv and d_sinks."""
    q, dims = inputs.q, (inputs.q.shape[-1], inputs.v.shape[-1])
    if not (q.size and inputs.k.size):
        return without_keys(inputs)

    def padded(x: Inputs) -> Inputs:
        dim, v_dim = heads.fitted(choice, *dims, dense=dense)
        return x._replace(q=heads.pad(x.q, dim), k=heads.pad(x.k, dim), v=heads.pad(x.v, v_dim))

    @kernel_settings()
    def kernel_forward(size: float | None, *args: Any) -> tuple:
        x = padded(Inputs(*args))
        out, lse = forward(x, x.scale_or(size))
        return out[..., : dims[1]], lse

    @kernel_settings()
    def kernel_backward(size: float | None, *args: Any) -> tuple:
        x = padded(Inputs(*args[: len(inputs)]))
        queries = Queries.of(x.q, *args[len(inputs) :])
        queries = queries._replace(d_out=heads.pad(queries.d_out, x.v.shape[-1]))
        dq, dk, dv, d_sinks = backward(x, x.scale_or(size), queries)
        return dq[..., : dims[0]], dk[..., : dims[0]], dv[..., : dims[1]], d_sinks

    def kernels(x: Inputs) -> tuple:
        signed, size = split_scale(x.q, x.scale_or(scale))
        static = size if isinstance(size, float) else None
        there, back = functools.partial(kernel_forward, static), functools.partial(kernel_backward, static)
        x = x._replace(q=signed, scale=scale_input(size)).batched()
        return transforms.kernel_with_vjp(
            transforms.keeping_outputs(there), back, _LAYOUT, *x, name=ATTENTION_RESIDUALS
        )

    def in_xla(x: Inputs) -> tuple:
        return portable_form(lambda x: portable(x, x.scale_or(scale)), _LAYOUT)(*x.batched())

    narrow = inputs._replace(k=inputs.k.astype(q.dtype), v=inputs.v.astype(q.dtype))
    return dispatch.run(choice, kernels, in_xla, narrow)


def without_keys(inputs: Inputs) -> tuple:
    """`(out, lse)` where there are no keys, or no queries."""
    row = jnp.zeros_like(inputs.q[..., 0], wide_dtype(inputs.q.dtype))
    out = heads.pad(jnp.zeros_like(inputs.q[..., :1]), inputs.v.shape[-1])
    return out, row + (-jnp.inf if inputs.sinks is None else inputs.sinks)


@contextlib.contextmanager
def kernel_settings() -> Iterator[None]:
    """The kernels and the code around them count in 32 bits, whatever the caller has set."""
    with jax.enable_x64(False):
        yield


def portable_form(f: Callable[[Inputs], tuple], layout: Layout) -> Callable[..., tuple]:
    """For `jax.numpy` code on one batch axis; the result takes the fields of `Inputs` with any number."""
    return functools.partial(transforms.portable, lambda *args: f(Inputs(*args)), layout)
