"""Greedy text generation with a Qwen model, for several prompts at once.

python examples/generate.py Qwen/Qwen3.5-0.8B "The capital of France is" "1, 1, 2, 3, 5,"
python examples/generate.py --random 8      # tokens a second for 8 prompts, at that model's shapes
"""

import argparse
import time

import jax

from jaxkern import qwen


def timed(model, prompts, steps):
    print("Compiling…", flush=True)
    qwen.generate(model, prompts, max_tokens=steps)
    start = time.perf_counter()
    rows = qwen.generate(model, prompts, max_tokens=steps)
    rate = sum(map(len, rows)) / (time.perf_counter() - start)
    print(f"{rate:,.0f} tokens a second for {len(prompts)} prompts, with prefill")
    return rows


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("prompts", nargs="*", default=["The capital of France is"])
    parser.add_argument("--random", type=int, metavar="PROMPTS", help="time random weights, in place of a model")
    parser.add_argument("--steps", type=int, default=128)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    args = parser.parse_args(argv)
    if (args.model is None) == (args.random is None) or args.steps < 1:
        parser.error("give either a model or --random, and at least one step")
    if args.model is None:
        model = qwen.init(jax.random.key(0), qwen.PRESETS["Qwen3.5-0.8B"], dtype=args.dtype)
        timed(model, [range(128 - i % 64) for i in range(args.random)], args.steps)
        return

    model, tokenizer = qwen.load(args.model, dtype=args.dtype), qwen.Tokenizer(args.model)
    rows = timed(model, [tokenizer.encode(prompt) for prompt in args.prompts], args.steps)
    for prompt, row in zip(args.prompts, rows, strict=True):
        print(f"\n{prompt}{tokenizer.decode(token for token in row if token not in model.config.eos_token_id)}")


if __name__ == "__main__":
    main()
