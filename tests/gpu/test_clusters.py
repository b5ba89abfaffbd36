"""A ring whose copies fill both blocks of a cluster."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._gpu import launch, roles
from jaxkern._gpu.ring import Ring
from jaxkern._gpu.sm90 import tiles
from tests import offline
from tests.gpu.harness import exact

CLUSTERS, MEMBERS, ITEMS, STAGES = 2, 2, 5, 2
X = exact(CLUSTERS, ITEMS, tiles.SIZE, tiles.SIZE)


def weighted_sums(x):
    """Each block sums its cluster's tiles, with weights that depend on the tile and on the block."""

    def body(refs, cluster):
        ring, member = refs.ring, lax.axis_index(launch.CLUSTER)

        def produce():
            @pl.loop(0, ITEMS)
            def _(item):
                stage = ring.reserve(item)
                source = refs.x.at[cluster, item]
                plgpu.copy_gmem_to_smem(source, ring.at(stage), ring.full.at[stage], collective_axes=launch.CLUSTER)

            ring.drain(ITEMS)

        def add(item, total):
            tile = tiles.load(ring.at(ring.wait(item)))
            plgpu.commit_smem()
            ring.release(item)
            return total + tiles.widen(tile) * (item + member).astype(jnp.float32)

        def consume(_):
            refs.out[cluster, member] = lax.fori_loop(0, ITEMS, add, tiles.zeros())

        roles.specialize(1, consume, produce)

    return launch.launch(
        "weighted_sums",
        body,
        grid=(CLUSTERS,),
        inputs={"x": x},
        outputs={"out": jax.ShapeDtypeStruct((CLUSTERS, MEMBERS, *x.shape[2:]), jnp.float32)},
        scratch={
            "ring": Ring.allocate(tiles.shared(STAGES, dtype=x.dtype), STAGES, copies=1, consumers=1).in_cluster()
        },
        warpgroups=2,
        cluster=MEMBERS,
    )["out"]


def test_each_block_of_a_cluster_gets_every_item_of_the_ring(kernels):
    weights = np.add.outer(range(MEMBERS), range(ITEMS))
    want = np.einsum("mi,cijk->cmjk", weights, X.astype(np.float32))
    np.testing.assert_array_equal(jax.jit(weighted_sums)(jnp.asarray(X)), want)


@pytest.mark.offline
def test_it_compiles():
    offline.compile(weighted_sums, X).assert_clean()
