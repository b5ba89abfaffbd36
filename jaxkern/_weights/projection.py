"""One projection of a fused call: its weights, and what is done to its result."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxkern._common import pytrees
from jaxkern._common.floats import wide_dtype
from jaxkern._weights.lora import AnyWeight
from jaxkern._weights.weight import Weight

# Each epilogue's operands, with their axes: B for x's leading axes and N for the outputs.
OPERANDS: dict[str | None, dict[str, str]] = {
    None: {},
    "sigmoid": {},
    "decay_gate": {"a": "N", "dt": "N"},
    "residual": {"hidden": "B N"},
    "shared_expert": {"hidden": "B N", "moe": "B N", "gate": "B 1"},
    # For the library's own use: `hidden + y` without `y`, which a kernel would have to write. Rows not `live` are zero.
    "sum": {"hidden": "B N"},
    "live_sum": {"hidden": "B N", "live": "B 1"},
}
SUMS = "sum", "live_sum"


@pytrees.register
@dataclasses.dataclass(frozen=True, eq=False)
class Projection:
    """`y = weight·x`, or `y = silu(weight·x)·(up·x)` for a gate/up pair. The methods add an epilogue::

        Projection(w_b).sigmoid()
        Projection(w_a, dtype=jnp.float32).decay_gate(a, dt)
        Projection(w_gate, w_up)

    Attributes:
        weight, up: `[N, K]`, each a `QuantizedWeight`, a `LoraWeight` or a dense array.
        dtype: of the results; by default that of `x`. The epilogue works in float32.
    """

    weight: AnyWeight
    up: AnyWeight | None = None
    _: dataclasses.KW_ONLY
    dtype: DTypeLike | None = dataclasses.field(default=None, metadata={"static": True})
    epilogue: str | None = dataclasses.field(default=None, metadata={"static": True})
    operands: tuple[Any, ...] = ()

    def sigmoid(self) -> Self:
        """`sigmoid(y)`."""
        return self._then("sigmoid")

    def decay_gate(self, a: ArrayLike, dt: ArrayLike) -> Self:
        """`a·softplus(y + dt)`, with `a` and `dt` `[N]`."""
        return self._then("decay_gate", a, dt)

    def residual(self, hidden: ArrayLike) -> Self:
        """The pair `(hidden + y, y)`, with `hidden` `[..., N]`."""
        return self._then("residual", hidden)

    def shared_expert(self, hidden: ArrayLike, moe: ArrayLike, gate: ArrayLike) -> Self:
        """The pair `(hidden + term, term)`, where `term = moe + gate·y`.

        `hidden` and `moe` are `[..., N]`. `gate` is `[...]` or `[..., 1]`, and is used as it is: no sigmoid.
        """
        return self._then("shared_expert", hidden, moe, gate)

    def _then(self, epilogue: str, *operands: ArrayLike) -> Self:
        if self.epilogue is not None:
            raise ValueError(f"the projection has the epilogue {self.epilogue} already; it can have only one")
        return dataclasses.replace(self, epilogue=epilogue, operands=operands)


def added_to(hidden: jax.Array, weight: AnyWeight, live: jax.Array | None = None) -> Projection:
    """The projection whose one result is `hidden + y`, or zero in a row that is not `live`."""
    if live is None:
        return Projection(weight, epilogue="sum", operands=(hidden,))
    return Projection(weight, epilogue="live_sum", operands=(hidden, live.astype(jnp.float32)))


def weights_of(projection: Projection) -> list[Weight]:
    """Its one or two weights, where `compound` has taken any adapters off."""
    return cast(list[Weight], given_weights(projection))


def given_weights(projection: Projection) -> list[AnyWeight]:
    return [projection.weight] if projection.up is None else [projection.weight, projection.up]


def result_count(projection: Projection) -> int:
    return 2 if projection.epilogue in ("residual", "shared_expert") else 1


def is_linear(projection: Projection) -> bool:
    """Whether its gradients can do without its products."""
    return projection.up is None and projection.epilogue in (None, "residual", *SUMS)


def product_dtype(projection: Projection, x_dtype: DTypeLike) -> DTypeLike:
    """A bare product is rounded as it leaves the accumulators, which saves a pass over it. Others stay wide."""
    bare = projection.up is None and projection.epilogue is None and projection.dtype == x_dtype
    return x_dtype if bare else wide_dtype(x_dtype)


def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return gate * jax.nn.sigmoid(gate) * up


def finish(
    epilogue: str | None,
    products: Sequence[jax.Array],
    operands: Sequence[jax.Array],
    softplus: Callable[[jax.Array], jax.Array] = jax.nn.softplus,
) -> list[jax.Array]:
    """A projection's results from its one or two products. Elementwise, so that XLA and the kernel share it."""
    y = products[0] if len(products) == 1 else swiglu(*products)
    match epilogue:
        case "sigmoid":
            return [jax.nn.sigmoid(y)]
        case "decay_gate":
            a, dt = operands
            return [a * softplus(y + dt)]
        case "residual":
            return [operands[0] + y, y]
        case "sum":
            return [operands[0] + y]
        case "live_sum":
            hidden, live = operands
            return [jnp.where(live > 0, hidden + y, 0.0)]
        case "shared_expert":
            hidden, moe, gate = operands
            term = moe + gate * y
            return [hidden + term, term]
    return [y]


def softplus_without_log1p(x: jax.Array) -> jax.Array:
    """For Mosaic, which lacks it. Where `1 + e` would lose the digits of `e`, the series takes over."""
    e = jnp.exp(-jnp.abs(x))
    series = e * (1 - e * (1 / 2 - e * (1 / 3 - e * (1 / 4))))
    return jnp.maximum(x, 0) + jnp.where(e < 1 / 32, series, jnp.log(1 + e))


def sigmoid_root(x: jax.Array) -> jax.Array:
    """For Mosaic: the sigmoid's square root is one instruction, where a division takes a subroutine."""
    return jax.lax.rsqrt(1 + jnp.exp(-x))


def sigmoid_without_division(x: jax.Array) -> jax.Array:
    root = sigmoid_root(x)
    return root * root
