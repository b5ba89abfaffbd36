"""Trains LoRA adapters over a quantised Qwen model with optax. It keeps an orbax checkpoint, and resumes from it.

python examples/lora.py                                  # a small random model learns to count
python examples/lora.py --model Qwen/Qwen3.5-0.8B --text notes.txt --tokens 1024 --rate 2e-4 --merged tuned
"""

import argparse
import functools
import re
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from matplotlib.figure import Figure
from tqdm import trange

from jaxkern import LoraWeight, QuantizedWeight, qwen

SMALL = qwen.PRESETS["Qwen3.5-0.8B"] | {
    "vocab_size": 64,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "num_attention_heads": 2,
    "head_dim": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
ADAPTED = r".*\.(mixer|mlp|shared)\.(q|k|v|z|out|gate|up|down)_proj"  # Not the routed experts.


def map_adapted(f, model):
    """The model with `f(name, matrix)` in place of each matrix that takes an adapter."""

    def one(path, w):
        name = jax.tree_util.keystr(path)
        return f(name, w) if re.fullmatch(ADAPTED, name) else w

    return jax.tree.map_with_path(one, model, is_leaf=lambda node: isinstance(node, QuantizedWeight))


def new_adapters(key, model, rank):
    """`b` starts at zero, so training starts from the base model."""
    adapters = {}

    def add(name, w):
        rows, columns = w.shape
        a = jax.random.normal(jax.random.fold_in(key, len(adapters)), (rank, columns)) * columns**-0.5
        adapters[name] = {"a": a, "b": jnp.zeros((rows, rank))}

    map_adapted(add, model)
    return adapters


def attach(model, adapters):
    return map_adapted(lambda name, w: LoraWeight(w, **adapters[name]), model)


def train(args, model, corpus):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(args.rate))

    # Only the adapters are differentiated and optimised, so the base keeps its bits.
    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, model, rows):
        loss = lambda adapters: qwen.loss(attach(model, adapters), rows[:, :-1], rows[:, 1:], recompute=args.recompute)
        value, gradients = jax.value_and_grad(loss)(state["adapters"])
        updates, moments = optimizer.update(gradients, state["moments"], state["adapters"])
        return {"adapters": optax.apply_updates(state["adapters"], updates), "moments": moments}, value

    adapters = new_adapters(jax.random.key(1), model, args.rank)
    state, losses = {"adapters": adapters, "moments": optimizer.init(adapters)}, []
    run = {key: getattr(args, key) for key in ("model", "format", "rank")} | {"text": zlib.crc32(corpus.tobytes())}
    options = ocp.CheckpointManagerOptions(max_to_keep=1)
    with ocp.CheckpointManager(args.checkpoint.absolute(), options=options) as checkpoints:
        if (last := checkpoints.latest_step()) is not None:
            log = checkpoints.restore(last, args=ocp.args.Composite(log=ocp.args.JsonRestore())).log
            if log["run"] != run:
                raise SystemExit(f"{args.checkpoint} is from another run, {log['run']}; give a new --checkpoint")
            state = checkpoints.restore(last, args=ocp.args.Composite(state=ocp.args.StandardRestore(state))).state
            losses = log["losses"]
        for i in (bar := trange(len(losses), args.steps, initial=len(losses), total=args.steps, desc="training")):
            starts = np.random.default_rng(i).integers(len(corpus) - args.tokens, size=(args.rows, 1))
            state, value = step(state, model, corpus[starts + np.arange(args.tokens + 1)])
            losses.append(float(value))
            bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
            if len(losses) % args.save_every == 0 or len(losses) == args.steps:
                log = ocp.args.JsonSave({"run": run, "losses": list(losses)})
                checkpoints.save(len(losses), args=ocp.args.Composite(state=ocp.args.StandardSave(state), log=log))
    return state["adapters"], losses


def plot(losses, path):
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(losses, linewidth=1)
    axes.set(title="LoRA over a quantised base", xlabel="Step", ylabel="Cross-entropy", ylim=(0, None))
    figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a folder, a hub name or a GGUF file; by default a small random model")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to train on, with --model")
    parser.add_argument("--tokenizer", help="where to take it from, if not from --model")
    defaults = {"format": "Q4_K", "rank": 8, "steps": 100, "rows": 4, "tokens": 32, "rate": 3e-3, "save-every": 50}
    for name, default in (defaults | {"checkpoint": Path("lora-checkpoint"), "plot": "lora.png"}).items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help="%(default)s by default")
    parser.add_argument("--recompute", action="store_true", help="trade time for memory")
    parser.add_argument("--merged", metavar="FOLDER", help="also save the tuned model there, for transformers")
    args = parser.parse_args(argv)
    if (args.model is None) != (args.text is None):
        parser.error("--model and --text go together")
    if min(args.rank, args.steps, args.rows, args.tokens, args.save_every) < 1:
        parser.error("every count should be at least 1")

    if args.model is None:
        corpus, model = np.arange(8 * args.tokens + 64) % 64, qwen.init(jax.random.key(0), SMALL)
    else:
        corpus = np.array(qwen.Tokenizer(args.tokenizer or args.model).encode(args.text.read_text("utf-8-sig")))
        if len(corpus) <= args.tokens:
            parser.error(f"{args.text} has {len(corpus)} tokens; it needs more than --tokens")
        model = qwen.load(args.model)
    pack = lambda _, w: w if isinstance(w, QuantizedWeight) else QuantizedWeight.quantize(w, args.format)
    model = map_adapted(pack, model)
    adapters, losses = train(args, model, corpus)
    print(
        f"loss {losses[0]:.4f} → {losses[-1]:.4f}; the adapters are in {args.checkpoint}, and the plot is {args.plot}"
    )
    plot(losses, args.plot)
    if args.merged:
        qwen.save(attach(model, adapters), args.merged, merge_adapters=True)
    return losses


if __name__ == "__main__":
    main()
