"""Sizes past what 32-bit offsets and a grid's second axis can hold. `test_compiled.py` compiles such sizes anywhere."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern
from jaxkern import DeltaRuleConfig
from reference import delta_rule as reference
from tests.delta_rule.cases import forward, inputs
from tests.helpers import assert_close, limit, only_kernels, upcast

pytestmark = pytest.mark.huge
LIMIT = limit("bfloat16")


@pytest.mark.parametrize("length", [1, 70], ids=["decode", "prefill"])
def test_slot_5000(implementation, length):
    x, slots = inputs((2 * length,), (16, 32), slots=2), np.array([5000, 3])
    cu_seqlens = np.arange(3) * length
    pool = jax.jit(lambda states: jnp.zeros((5001, 32, 128, 128)).at[slots].set(states))(x.state)
    call = functools.partial(jaxkern.ragged_gated_delta_rule, max_seqlen=length, implementation=implementation)
    out, pool = jax.jit(call, donate_argnums=5)(*x[:5], pool, cu_seqlens, slots)
    assert_close((out, pool[slots]), reference.ragged_gated_delta_rule(*upcast(x), cu_seqlens, [0, 1]), LIMIT)
    written = jax.jit(lambda pool: (pool != 0).any((1, 2, 3)))(pool)
    assert np.flatnonzero(written).tolist() == [3, 5000]


@pytest.mark.parametrize("form", ["recurrent", "chunked"])
def test_over_65535_sequence_heads(implementation, form):
    rows, some = 2100, np.array([0, 2047, 2048, 2099])
    distinct = inputs((7, 2), (16, 32), (64, 64))
    x = jax.tree.map(lambda a: jnp.asarray(a)[np.arange(rows) % 7], distinct)
    want = [a[some % 7] for a in forward(distinct, implementation="reference")]
    options = {"implementation": implementation, "config": DeltaRuleConfig(form=form)}
    assert_close([a[some] for a in forward(x, **options)], want, LIMIT)

    tokens = [a.reshape(-1, *a.shape[2:]) for a in x[:5]]
    indices = np.arange(rows + 1)
    out, pool = jaxkern.ragged_gated_delta_rule(*tokens, x.state, 2 * indices, indices[:-1], max_seqlen=2, **options)
    assert_close([out.reshape(x.v.shape)[some], pool[some]], want, LIMIT)


@only_kernels
def test_values_past_int32(implementation):
    """A wipe at the start of the last block of tokens makes that block's results known."""
    block = inputs((1, 256), (1, 32))
    block.g[:, 0] = -np.inf

    @jax.jit
    def last_block(x):
        tokens = [jnp.tile(a, (1, 2100) + (1,) * (a.ndim - 2)) for a in x[:5]]
        out, state = jaxkern.gated_delta_rule(*tokens, x.state, implementation=implementation)
        return out[:, -256:], state

    assert_close(last_block(block), forward(block, implementation="reference"), LIMIT)
