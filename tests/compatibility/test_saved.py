"""What release 0.1.0 saved opens whole, and means what it meant."""

import dataclasses
import functools
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern
from tests.compatibility.subjects import SUBJECTS

DATA = Path(__file__).parent / "data"


@functools.cache
def built_today(name):
    return jax.eval_shape(SUBJECTS[name].build)


def saved(name):
    """The leaves, and the values that they stand for."""
    with np.load(DATA / f"{name}.npz") as file:
        leaves = [file[f"leaf{i}"].view(jnp.dtype(str(dtype))) for i, dtype in enumerate(file["dtypes"])]
        return leaves, [file[key] for key in file if key.startswith("value")]


def assert_is_the_saved(name, loaded):
    leaves, values = saved(name)
    contents = lambda tree: [(x.dtype, x.shape, np.asarray(x).tobytes()) for x in jax.tree.leaves(tree)]
    assert contents(loaded) == contents(leaves)
    for got, want in zip(jax.tree.leaves(SUBJECTS[name].values(loaded)), values, strict=True):
        assert np.isfinite(want).all() and want.any()
        margin = SUBJECTS[name].tolerance * np.abs(want).max()
        np.testing.assert_allclose(np.asarray(got, np.float32), want, rtol=0, atol=margin, strict=True)


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.mark.parametrize("name", SUBJECTS)
def test_leaves_fill_the_tree_that_the_same_call_builds_today(name):
    template, (leaves, _) = built_today(name), saved(name)
    assert [(x.shape, x.dtype) for x in jax.tree.leaves(template)] == [(x.shape, x.dtype) for x in leaves]
    assert_is_the_saved(name, jax.tree.structure(template).unflatten(map(jnp.asarray, leaves)))


@pytest.mark.parametrize("name", SUBJECTS)
def test_a_pickle_loads_with_every_field(name):
    loaded = pickle.loads((DATA / f"{name}.pickle").read_bytes())
    assert jax.tree.structure(loaded) == jax.tree.structure(built_today(name))
    assert_is_the_saved(name, dataclasses.replace(loaded))


@pytest.mark.parametrize("name", [name for name in SUBJECTS if name.startswith("cache")])
def test_a_cache_loads_from_its_dict(name):
    with np.load(DATA / f"{name}.dict.npz") as file:
        assert_is_the_saved(name, jaxkern.PagedKVCache.from_dict(file))
