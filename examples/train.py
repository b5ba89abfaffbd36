"""Trains a small hybrid of the Gated DeltaNet block and MoBA on associative recall, in packed sequences.

A document lists pairs of a key and a value, then asks for the same keys in another order. Rows are sharded over all
devices, of all processes if there are several.

    python examples/train.py --implementation mosaic xla --plot loss.png
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P
from matplotlib.figure import Figure
from tqdm import trange

import jaxkern

KEYS = VALUES = 64
HEADS = 2


def make_batch(rng, rows, length):
    """Tokens, segment ids (−1 for padding), and the value to predict after each question (−1 elsewhere)."""
    tokens, ids, answers = np.zeros((rows, length), np.int32), *np.full((2, rows, length), -1, np.int32)
    for row in range(rows):
        start = 0
        while (room := min((length - start) // 4, 48)) >= 2:
            count = rng.integers(2, room + 1)
            pairs = np.stack([rng.permutation(KEYS)[:count], KEYS + rng.integers(VALUES, size=count)], axis=1)
            asked, end = rng.permutation(pairs), start + 4 * count
            tokens[row, start:end], ids[row, start:end] = np.concatenate([pairs, asked]).ravel(), start
            answers[row, end - 2 * count : end : 2] = asked[:, 1]
            start = end
    return tokens, ids, answers


def init(key, hidden):
    keys = iter(jax.random.split(key, 7))
    matrix = lambda rows: jax.random.normal(next(keys), (rows, hidden)) * hidden**-0.5
    return {
        "embedding": matrix(KEYS + VALUES) * hidden**0.5,
        "block": jaxkern.GatedDeltaNetParams.init(next(keys), hidden, HEADS, HEADS, hidden // HEADS, hidden // HEADS),
        **{name: matrix(hidden) for name in "qkvo"},
        "head": matrix(KEYS + VALUES),
    }


def rms_norm(x):
    return (x * jax.lax.rsqrt(jnp.mean(x.astype(jnp.float32) ** 2, -1, keepdims=True) + 1e-6)).astype(x.dtype)


def loss(params, tokens, ids, answers, implementation):
    linear = lambda name, x: x @ params[name].astype(x.dtype).T
    x = params["embedding"].at[tokens].get(out_sharding=P("data")).astype(jnp.bfloat16)
    x, _ = jaxkern.gated_delta_net(params["block"], x, segment_ids=ids, implementation=implementation)
    q, k, v = (linear(name, rms_norm(x)).reshape(*tokens.shape, HEADS, -1) for name in "qkv")
    out = jaxkern.moba_attention(q, k, v, block_size=64, top_k=1, segment_ids=ids, implementation=implementation)
    logits = linear("head", rms_norm(x + linear("o", out.reshape(x.shape)))).astype(jnp.float32)
    targets = jax.nn.one_hot(answers, KEYS + VALUES)  # All zeros for −1.
    return optax.softmax_cross_entropy(logits, targets).sum() / targets.sum()


def train(args, implementation):
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(args.rate, args.steps))
    )

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, moments, batch):
        value, gradients = jax.value_and_grad(loss)(params, *batch, implementation)
        updates, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments, value

    params = jax.jit(lambda: init(jax.random.key(0), args.hidden))()
    moments, rng, losses = jax.jit(optimizer.init)(params), np.random.default_rng(0), []
    for _ in (bar := trange(args.steps, desc=implementation or "training", disable=jax.process_index() > 0)):
        # Every process draws the same batch, and keeps its own devices' rows.
        batch = jax.device_put(make_batch(rng, args.rows, args.tokens), P("data"))
        params, moments, value = step(params, moments, batch)
        losses.append(float(value))
        bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return losses


def plot(curves, path):
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, losses in curves.items():
        axes.plot(losses, label=name or "default", linewidth=1)
    axes.set(title="Associative recall", xlabel="Step", ylabel="Cross-entropy of the answers", ylim=(0, None))
    axes.legend(title="Implementation", frameon=False)
    figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"steps": 1500, "rows": 32, "tokens": 256, "hidden": 128, "rate": 3e-3}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help="%(default)s by default")
    parser.add_argument("--implementation", nargs="+", choices=["mosaic", "triton", "xla"], default=[None])
    parser.add_argument("--plot", default="loss.png")
    parser.add_argument("--distributed", nargs=3, metavar=("HOST:PORT", "PROCESSES", "INDEX"))
    args = parser.parse_args(argv)
    if args.distributed:
        address, count, index = args.distributed
        jax.distributed.initialize(address, int(count), int(index), coordinator_bind_address=address)
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",))):
        curves = {name: train(args, name) for name in args.implementation}
    if jax.process_index() == 0:
        for name, losses in curves.items():
            print(f"{name or 'default'}: loss {losses[0]:.4f} → {losses[-1]:.4f}")
        plot(curves, args.plot)
    return curves


if __name__ == "__main__":
    main()
