"""Answers a prompt with a Qwen3.5, Qwen3.5-MoE or Qwen3-Next checkpoint.

    python -m jaxkern.qwen Qwen/Qwen3.5-0.8B "Why is the sky blue?"
    python -m jaxkern.qwen model.gguf --tokenizer Qwen/Qwen3.5-0.8B --raw "1, 1, 2, 3, 5,"

The text goes to standard output, and all else to standard error.
"""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence

import jax

from jaxkern import qwen
from jaxkern.qwen.loading import is_gguf, read_config


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m jaxkern.qwen", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", help="a Hugging Face folder, a name on the hub, or a GGUF file")
    add("prompt", help="your message, or - to read it from standard input")
    add("--tokenizer", help="a folder or hub name to take the tokenizer from; a GGUF file needs it")
    add("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    add("--system", help="a system message")
    add(
        "--think",
        action=argparse.BooleanOptionalAction,
        help="whether to reason first; by default as the template says",
    )
    add("--max-tokens", type=int, default=512, metavar="N", help="the most new tokens (%(default)s)")
    add("--temperature", type=float, default=0.0, metavar="T", help="0, the default, takes the likeliest token")
    add("--top-p", type=float, default=1.0, metavar="P", help="sample among tokens with this much probability (1)")
    add("--seed", type=int, default=0, help="for sampling (%(default)s)")
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16", help="of activations (%(default)s)")
    add("--kv-format", metavar="FORMAT", help="a quantised cache, such as fp8 or turbo4")
    args = parser.parse_args(argv)
    if args.max_tokens < 1 or not args.temperature >= 0 or not 0 < args.top_p <= 1:
        parser.error("--max-tokens should be at least 1, --temperature at least 0, and --top-p in (0, 1]")
    return args


def _encode(args: argparse.Namespace, tokenizer: qwen.Tokenizer) -> list[int]:
    text = sys.stdin.read() if args.prompt == "-" else args.prompt
    if not text:
        raise ValueError("the prompt is empty")
    if args.raw or tokenizer.chat_template is None:
        if args.system is not None or args.think is not None:
            raise ValueError(
                "--system and --think need a chat template, and " + ("--raw skips it" if args.raw else "there is none")
            )
        return tokenizer.encode(text)
    messages = [{"role": "system", "content": args.system}] if args.system is not None else []
    variables = {} if args.think is None else {"enable_thinking": args.think}
    return tokenizer.encode_chat([*messages, {"role": "user", "content": text}], **variables)


def _answer(args: argparse.Namespace) -> None:
    if args.tokenizer is None:
        read_config(args.model)  # If it is missing, or another kind of model, that matters more than its tokenizer.
    if args.tokenizer is None and is_gguf(args.model):
        raise ValueError(
            "a GGUF file needs --tokenizer, with the folder or hub name of the model that it was made from"
        )
    tokenizer = qwen.Tokenizer(args.tokenizer or args.model)
    prompt = _encode(args, tokenizer)
    model = qwen.load(args.model, dtype=args.dtype, progress=True)
    stops = (*model.config.eos_token_id, *tokenizer.end_ids)
    sampling = {"temperature": args.temperature, "top_p": args.top_p, "key": jax.random.key(args.seed)}
    steps = qwen.stream(
        model, [prompt], max_tokens=args.max_tokens, stop_tokens=stops, kv_format=args.kv_format, **sampling
    )
    times, ids = [time.perf_counter()], []

    def tokens() -> Iterator[int]:
        for step in steps:
            times.append(time.perf_counter())
            ids.append(step[0])
            if step[0] not in stops:
                yield step[0]

    print(f"Compiling for {jax.devices()[0].device_kind}...", file=sys.stderr, flush=True)
    for piece in tokenizer.decode_stream(tokens()):
        print(piece, end="", flush=True)
    print(flush=True)
    report = f"{len(prompt):,} prompt tokens in {times[1] - times[0]:.1f} s with compilation; {len(ids):,} new"
    report += f", at {(len(ids) - 1) / (times[-1] - times[1]):,.1f} tokens a second" if len(ids) > 1 else ""
    print(report + "; stopped by --max-tokens" * (ids[-1] not in stops), file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    args = _arguments(argv)
    try:
        _answer(args)
    except KeyboardInterrupt:
        return 130
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        hint = "try a quantised checkpoint, a shorter prompt or --kv-format fp8"
        print(f"error: {args.model} does not fit in the device's memory; {hint}", file=sys.stderr)
        return 1
    except (ImportError, MemoryError, OSError, TypeError, ValueError) as error:
        print("error:", *str(error).split(), file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
