"""Trains an ensemble of blocks at several learning rates under one `vmap`, then takes per-example gradients.

The task is to output the previous token's input, which the block's convolution and state can both learn.
"""

import argparse

import jax
import jax.numpy as jnp
from jax import lax

import jaxkern


def loss(params, x):
    """Of one sequence `[T, hidden]`, or of a batch."""
    y, _ = jaxkern.gated_delta_net(params, x.astype(jnp.bfloat16), residual=False)
    return jnp.mean((y[..., 1:, :] - x[..., :-1, :]) ** 2)


def train(key, rate, x, steps):
    def step(params, _):
        value, gradients = jax.value_and_grad(loss)(params, x)
        return jax.tree.map(lambda w, dw: w - rate * dw, params, gradients), value

    hidden = x.shape[-1]
    params = jaxkern.GatedDeltaNetParams.init(key, hidden, 2, 4, hidden // 2, hidden // 2)
    return lax.scan(step, params, length=steps)


def gradient_norm(params, x):
    return jnp.sqrt(sum(jnp.sum(dw**2) for dw in jax.tree.leaves(jax.grad(loss)(params, x))))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args(argv)
    x = jax.random.normal(jax.random.key(0), (4, args.tokens, args.hidden))
    rates = jnp.array([0.03, 0.1, 0.3, 1.0])

    # The kernels see the ensemble as a larger grid: there are no more launches than for one member.
    sweep = jax.jit(jax.vmap(lambda key, rate: train(key, rate, x, args.steps)))
    ensemble, losses = sweep(jax.random.split(jax.random.key(1), len(rates)), rates)
    for rate, curve in zip(rates, losses, strict=True):
        print(f"learning rate {rate:.2f}: loss {curve[0]:.3f} → {curve[-1]:.3f}")

    best = jax.tree.map(lambda w: w[jnp.nanargmin(losses[:, -1])], ensemble)
    norms = jax.jit(jax.vmap(gradient_norm, in_axes=(None, 0)))(best, x)
    print("each example's gradient norm in the best member:", norms)
    return losses, norms


if __name__ == "__main__":
    main()
