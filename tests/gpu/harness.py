"""Small kernels, each around one primitive of `jaxkern._gpu`.

    @case("lanes.times", a=words(128, 4), b=words(128))
    def _(r):
        return [lanes.times(held(r.a), held(r.b))]

An array is a kernel input, `Updated(array)` one that the kernel may write, and anything else is scratch. The results
are the values that the body returns, and the updated arrays.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._common import in_place
from jaxkern._gpu import fragments, lanes, launch

CASES = {}
HALVES = jnp.bfloat16, jnp.float16
_rng = np.random.default_rng(0)


class Updated(NamedTuple):
    array: np.ndarray


@dataclasses.dataclass(frozen=True)
class Case:
    body: Callable
    arrays: dict
    updated: tuple
    scratch: dict
    blocks: int

    def __call__(self, arrays):
        def run(arrays, outputs):
            types, inputs = [], {key: in_place.new_ref(x) if key in self.updated else x for key, x in arrays.items()}

            def body(refs, _):
                for n, value in enumerate(self.body(refs) or ()):
                    value = value.astype(jnp.float32) if value.dtype.itemsize == 2 else value
                    types.append(jax.ShapeDtypeStruct(value.shape, value.dtype))
                    if outputs:
                        getattr(refs, f"result{n}")[...] = value

            results = launch.launch(
                "case", body, grid=(self.blocks,), inputs=inputs, outputs=outputs, scratch=self.scratch
            )
            return results | {key: in_place.freeze(inputs[key]) for key in self.updated}, types

        types = []  # A first trace finds the results' shapes.
        jax.eval_shape(lambda arrays: types.extend(run(arrays, {})[1]), arrays)
        return run(arrays, {f"result{n}": kind for n, kind in enumerate(types)})[0]


def case(name, *, blocks=1, **operands):
    """`name` is the primitive's, or those of a few that only work together, joined by `+`."""
    updated = tuple(key for key, x in operands.items() if isinstance(x, Updated))
    arrays = {
        key: x.array if key in updated else x for key, x in operands.items() if isinstance(x, np.ndarray | Updated)
    }
    scratch = {key: x for key, x in operands.items() if key not in arrays}

    def register(body):
        assert name not in CASES
        CASES[name] = Case(body, arrays, updated, scratch, blocks)

    return register


def held(ref):
    """In registers, by Pallas alone: as `lanes` holds 128 rows, or `fragments` 64."""
    if ref.shape[0] == lanes.THREADS:
        return plgpu.load(ref, layout=lanes.layout(ref.shape), optimized=False)
    return plgpu.load(ref, layout=fragments.MATRIX if len(ref.shape) == 2 else fragments.ROW, optimized=False)


def fill(barrier, *pairs):
    """Copies each input to its scratch by TMA, and waits."""
    for source, target in pairs:
        plgpu.copy_gmem_to_smem(source, target, barrier)
        plgpu.barrier_wait(barrier)


def flush(source, target):
    """Copies scratch to an updated array by TMA, and waits."""
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(source, target)
    plgpu.wait_smem_to_gmem(0)


def words(*shape):
    return _rng.integers(0, 2**32, shape, np.uint32)


def integers(low, high, *shape):
    return _rng.integers(low, high, shape, np.int32)


def floats(*shape):
    return _rng.standard_normal(shape, np.float32)


def exact(*shape, dtype=jnp.bfloat16):
    """Small whole numbers, whose sums and products do not depend on their order."""
    return integers(-7, 8, *shape).astype(dtype)


def zeros(*shape, dtype=np.float32):
    return Updated(np.zeros(shape, dtype))


def distinct(count, of):
    """Row numbers, of which some are negative."""
    return np.where(_rng.random(count) < 0.2, -1, _rng.permutation(of)[:count]).astype(np.int32)
