"""Trace-time checks of arguments. Each error names the argument, what it is and what it should be."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

FLOATS = ("bfloat16", "float16", "float32", "float64")
_INT32 = np.iinfo(np.int32)


class Shapes:
    """Checks the arrays of one call against patterns, and against each other.

    A pattern is a list of axes such as `"*B T Hk K"`. A name takes its size from the first array that has it,
    a number stands for itself, and a leading `*name` stands for zero or more axes.

        shapes = Shapes()
        q = shapes.floats("q", q, "*B T H K")
        g = shapes.floats("g", g, "*B T H")
        shapes["T"], shapes.batch("B")
    """

    def __init__(self) -> None:
        self._seen: dict[str, tuple[tuple[int, ...], str]] = {}  # Axis name: its sizes, and who set them.

    def __getitem__(self, axis: str) -> int:
        return self._seen[axis][0][0]

    def batch(self, axis: str = "B") -> tuple[int, ...]:
        return self._seen[f"*{axis}"][0]

    def array(self, name: str, x: Any, pattern: str) -> jax.Array | np.ndarray:
        """`x` as it came, whatever its dtype."""
        self.match(name, _array(name, x).shape, pattern)
        return x

    def floats(self, name: str, x: Any, pattern: str, dtypes: tuple[str, ...] = FLOATS) -> jax.Array:
        """`x` as a JAX array, with its dtype kept."""
        x = self.array(name, x, pattern)
        if jax.dtypes.canonicalize_dtype(x.dtype).name not in dtypes:
            raise TypeError(f"{name} has dtype {x.dtype}; it should be {' or '.join(dtypes)}")
        return jnp.asarray(x)

    def integers(self, name: str, x: Any, pattern: str) -> jax.Array | np.ndarray:
        """`x` as it came, once it is known to hold integers."""
        x = self.array(name, x, pattern)
        if not jnp.issubdtype(x.dtype, jnp.integer):
            raise TypeError(f"{name} has dtype {x.dtype}; it should have an integer dtype")
        return x

    def indices(self, name: str, x: Any, pattern: str) -> jax.Array:
        """`x` as int32. Wider values saturate, so that an index out of range cannot wrap into range."""
        x = self.integers(name, x, pattern)
        if not np.can_cast(x.dtype, np.int32):
            x = x.clip(np.array(max(_INT32.min, np.iinfo(x.dtype).min), x.dtype), np.array(_INT32.max, x.dtype))
        return jnp.asarray(x.astype(np.int32))

    def segment_ids(self, name: str, x: Any, pattern: str) -> jax.Array:
        """`x` as int32. Wider ids are renumbered, since narrowing could make two documents one."""
        ids = self.integers(name, x, pattern)
        if not np.can_cast(ids.dtype, np.int32):
            xp = np if isinstance(ids, np.ndarray) else jnp
            ids = xp.where(ids < 0, -1, xp.cumsum(ids != xp.roll(ids, 1, axis=-1), axis=-1, dtype=np.int32))
        return jnp.asarray(ids.astype(np.int32))

    def match(self, name: str, shape: tuple[int, ...], pattern: str) -> None:
        axes = pattern.split()
        starred = bool(axes) and axes[0].startswith("*")
        extra = len(shape) - (len(axes) - starred)
        problem = f"{name} has shape {tuple(shape)}; it should be [{', '.join(axes)}]"
        if extra < 0 or (extra and not starred):
            raise ValueError(problem)
        groups = [tuple(shape[:extra])] * starred + [(size,) for size in shape[extra:]]
        for axis, sizes in zip(axes, groups, strict=True):
            if axis.isdigit():
                if sizes != (int(axis),):
                    raise ValueError(problem)
                continue
            want, source = self._seen.setdefault(axis, (sizes, name))
            if sizes != want:
                raise ValueError(f"{problem} with {axis} = {want if axis[0] == '*' else want[0]}, as in {source}")


def _array(name: str, x: Any) -> jax.Array | np.ndarray:
    if not isinstance(x, jax.Array | np.ndarray | np.generic):
        raise TypeError(f"{name} is {type(x).__name__}; it should be a JAX or NumPy array")
    return x  # type: ignore[return-value]


def _describe(value: Any) -> str:
    if isinstance(value, jax.core.Tracer):
        return "a traced value (close over it, or name it in jit's static_argnames)"
    return f"an array of shape {value.shape}" if getattr(value, "shape", ()) else repr(value)


def _python_scalar(value: Any) -> Any:
    concrete = isinstance(value, jax.Array | np.ndarray | np.generic) and not isinstance(value, jax.core.Tracer)
    return value.item() if concrete and value.shape == () else value


def flag(name: str, value: Any) -> bool:
    value = _python_scalar(value)
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {_describe(value)}; it should be True or False")
    return value


def integer(name: str, value: Any, minimum: float = 1) -> int:
    """A static integer of at least `minimum`."""
    value = _python_scalar(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {_describe(value)}; it should be a Python integer")
    if int(value) < minimum:
        raise ValueError(f"{name} is {value}; it should be at least {minimum}")
    return int(value)


def number(name: str, value: Any, *, positive: bool = False) -> float:
    """A static, finite number."""
    value = _python_scalar(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {_describe(value)}; it should be a Python number")
    if not math.isfinite(value) or (positive and value <= 0):
        raise ValueError(f"{name} is {value}; it should be finite{' and positive' * positive}")
    return float(value)


def float_dtype(name: str, dtype: np.dtype) -> np.dtype:
    if dtype.name not in FLOATS:
        raise TypeError(f"{name} is {dtype}; it should be {' or '.join(FLOATS)}")
    return dtype


def instance[T](name: str, value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{name} is {_describe(value)}; it should be a {kind.__name__}")
    return value
