"""`qk_norm_rope`: checks, dispatch and gradients."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkern._common import checks, dispatch, promotion, transforms
from jaxkern._common.layout import Layout
from jaxkern._rope import mosaic, xla
from jaxkern._rope.options import Options

ROPE_RESIDUALS = "jaxkern_rope_residuals"
LAYOUT = Layout(
    {"q": "B h .", "k": "B h .", "positions": "B ...", "q_weight": ".", "k_weight": ".", "inv_freq": "."},
    outputs=("B h .", "B h ."),
    differentiable=("q", "k", "q_weight", "k_weight", "inv_freq"),
    weights=("q_weight", "k_weight", "inv_freq"),
)


@promotion.standard
def qk_norm_rope(
    q: ArrayLike,
    k: ArrayLike,
    positions: ArrayLike,
    q_weight: ArrayLike | None = None,
    k_weight: ArrayLike | None = None,
    *,
    rotary_dim: int | None = None,
    theta: float = 10000.0,
    inv_freq: ArrayLike | None = None,
    interleaved: bool = False,
    eps: float = 1e-6,
    mrope_section: Sequence[int] | None = None,
    attention_factor: float = 1.0,
    implementation: dispatch.Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Normalises each head of q and k, then rotates it by its token's position.

    Args:
        q, k: `[..., T, Hq, D]` and `[..., T, Hk, D]`.
        positions: `[..., T]` integers; `[3, ..., T]` with `mrope_section`.
        q_weight, k_weight: `[D]`, the RMS norm's multiplier. None skips that norm.
        rotary_dim: how many leading channels, r, are rotated. By default all, or twice the length of `inv_freq`.
        theta: pair `j` turns by `position·theta^(−2j/r)`, computed in float32.
        inv_freq: `[r/2]`, replaces `theta^(−2j/r)`.
        interleaved: pairs channels `(2j, 2j + 1)` rather than `(j, j + r/2)`. A checkpoint's `mrope_interleaved`
            means something else: leave this False for it.
        eps: added to the mean square.
        mrope_section: how many pairs each of three position axes turns, r/2 in all. Pair `j` takes axis `a = j % 3`
            while `j < 3·mrope_section[a]`, and axis 0 after that.
        attention_factor: multiplies the rotated channels, as YaRN asks.
        implementation: "mosaic", "xla", or None for the fastest that applies.

    Returns:
        The new q and k, in their own shapes and dtypes.

    Examples:
        At position 1, the first pair turns by one radian:

        >>> x = jnp.array([1.0, 0.0]).reshape(1, 1, 2)
        >>> q, k = jaxkern.qk_norm_rope(x, x, jnp.array([1]))
        >>> print(f"{q[0, 0, 0]:.2f} {q[0, 0, 1]:.2f}")
        0.54 0.84
    """
    shapes = checks.Shapes()
    q, k = shapes.floats("q", q, "*B T Hq D"), shapes.floats("k", k, "*B T Hk D")
    if mrope_section is None:
        positions = shapes.indices("positions", positions, "*B T")
    else:
        positions = shapes.indices("positions", positions, " ".join(map(str, (3, *q.shape[:-2]))))
        positions = jnp.moveaxis(positions, 0, -1)
    weights = [
        None if weight is None else shapes.floats(name, weight, "D")
        for name, weight in (("q_weight", q_weight), ("k_weight", k_weight))
    ]
    for name, x in (("q", q), ("k", k)):
        if 0 in x.shape[-2:]:
            raise ValueError(f"{name} has shape {x.shape}; it should have at least one head and one channel")
    interleaved, eps = checks.flag("interleaved", interleaved), checks.number("eps", eps)
    if eps < 0:
        raise ValueError(f"eps is {eps}; it should not be negative")
    frequencies = _frequencies(shapes["D"], rotary_dim, checks.number("theta", theta, positive=True), inv_freq)
    factor = checks.number("attention_factor", attention_factor, positive=True)
    options = Options(interleaved, eps, _section(mrope_section, len(frequencies)), factor)
    choice = dispatch.choose(
        "qk_norm_rope",
        implementation,
        dispatch.needs_16_bits("q", q),
        dispatch.needs_16_bits("k", k),
        mosaic.obstacle(shapes["D"], 2 * len(frequencies), interleaved),
    )
    return _run(choice, options, q, k, positions, *weights, frequencies)


def _frequencies(channels: int, rotary_dim: int | None, theta: float, inv_freq: ArrayLike | None) -> Any:
    given = None if inv_freq is None else checks.Shapes().floats("inv_freq", inv_freq, "r/2")
    if rotary_dim is not None:
        rotary, source = checks.integer("rotary_dim", rotary_dim, 2), "rotary_dim"
    elif given is not None:
        rotary, source = 2 * len(given), "twice the length of inv_freq"
    else:
        rotary, source = channels, "rotary_dim, by default the head size,"
    if rotary % 2 or not 0 < rotary <= channels:
        raise ValueError(f"{source} is {rotary}; it should be even, positive and at most the head size, {channels}")
    if given is None:
        return theta ** (np.arange(0, rotary, 2) / -rotary)
    if 2 * len(given) != rotary:
        raise ValueError(f"inv_freq has shape {given.shape}; it should be [rotary_dim / 2] = ({rotary // 2},)")
    return given


def _section(section: Any, pairs: int) -> tuple[int, ...] | None:
    if section is None:
        return None
    if not isinstance(section, list | tuple):
        raise TypeError(f"mrope_section is {type(section).__name__}; it should be a list or tuple of three integers")
    sizes = tuple(checks.integer("an entry of mrope_section", size, 0) for size in section)
    if len(sizes) != 3 or sum(sizes) != pairs:
        raise ValueError(f"mrope_section is {section}; it should be three counts that sum to rotary_dim / 2 = {pairs}")
    return sizes


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(choice: dispatch.Choice, options: Options, *args: Any) -> tuple[jax.Array, jax.Array]:
    portable = functools.partial(xla.norm_rope, options=options)

    def forward(q: jax.Array, k: jax.Array, positions: jax.Array, *tables: Any, keep: bool) -> tuple:
        tables = jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == jnp.float64 else x, tables)
        return mosaic.norm_rope(q, k, positions, *tables, options=options)

    def backward(q: jax.Array, k: jax.Array, positions: jax.Array, *rest: Any) -> tuple:
        dispatch.in_xla(choice.operation, "backward pass")
        *tables, dq, dk = rest
        return jax.vjp(lambda q, k, *tables: portable(q, k, positions, *tables), q, k, *tables)[1]((dq, dk))

    return dispatch.run(
        choice,
        functools.partial(transforms.kernel_with_vjp, forward, backward, LAYOUT, name=ROPE_RESIDUALS),
        functools.partial(transforms.portable, portable, LAYOUT),
        *args,
    )
