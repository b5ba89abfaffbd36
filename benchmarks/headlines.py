"""The README's table of speeds, which the report keeps equal to the measured results."""

import re
from pathlib import Path
from typing import NamedTuple

from benchmarks import figures
from benchmarks.case import OURS

CHART = "charts/gated-delta-rule-forward-and-backward.svg"
_GENERATED = re.compile(r"(?<=<!-- python -m benchmarks.report writes this part -->\n).*?(?=<!-- end -->)", re.DOTALL)


class Headline(NamedTuple):
    operation: str
    shape: str
    case: str
    rival: tuple[str, str, str] | None = None  # What to call it, its case and its library. By default the case's peers.
    tokens: int = 0  # Of a whole model's call.


_DELTA, _DECODE = "delta_rule/1x32768_16_32/{}/mixed", "64x1_kv4096_32_8_d128"
_BUNDLE = "models/bundle_9B_Q4_K_1"
HEADLINES = [
    Headline("Qwen3.5-9B in Q4_K, a decode step", "Random weights in a `Bundle`, context 4,096", _BUNDLE, tokens=1),
    Headline("… without the `Bundle`", "The host handles each array", "models/decode_9B_Q4_K_1", tokens=1),
    Headline("… for a batch", "Batch 64", "models/decode_9B_Q4_K_64", tokens=64),
    Headline("Qwen3.5-9B, prefill", "8,192 tokens", "models/prefill_9B", tokens=8192),
    Headline("Qwen3.5-0.8B, loss and gradients", "8,192 tokens", "models/train_0.8B", tokens=8192),
    Headline("Gated delta rule", "32,768 tokens, 16/32 heads, mixed gates", _DELTA.format("forward")),
    Headline("… with backward", "The same", _DELTA.format("backward")),
    Headline("… decode", "Batch 64", "delta_rule/decode_64"),
    Headline("Paged decode", "64 × 4,096 keys, 32/8 heads", f"paged/decode/{_DECODE}/page16"),
    Headline("… from a `turbo4` cache", "The same", f"kv_formats/decode/{_DECODE}/turbo4_turbo4"),
    Headline("Paged prefill", "4,096 queries, 16,384 keys", "paged/prefill/1x4096_kv16384_32_8_d128/page16"),
    Headline("Dense attention with backward", "4 × 4,096 tokens, 32/8 heads", "attention/4x4096_32_8_d128/backward"),
    Headline(
        "MoBA",
        "2 × 65,536 tokens, 16 heads",
        "moba/65536_128x7/forward",
        ("Dense cuDNN", "attention/65536/forward", "cuDNN"),
    ),
    Headline(
        "Q4_K matmul",
        "One row by 12288 × 4096",
        "weights/matmul/Q4_K/1_rows",
        ("XLA in bfloat16", "weights/matmul/bfloat16/1_rows", "XLA"),
    ),
    Headline("Routed experts", "4,096 tokens, 8 of 256; peers make only the products", "experts/4096_tokens/bfloat16"),
    Headline("… in Q4_K", "One token", "experts/1_token/Q4_K"),
]


def table(rows: list[figures.Row]) -> str:
    """The headlines that have been measured."""
    times = {row["name"]: {name: e["us"] for name, e in row["entries"].items() if "us" in e} for row in rows}
    lines = []
    for operation, shape, case, rival, tokens in HEADLINES:
        peers = dict(times.get(case, {}))
        if (ours := peers.pop(OURS, None)) is None:
            continue
        if rival and rival[2] in times.get(rival[1], {}):
            peers[rival[0]] = times[rival[1]][rival[2]]
        beside = "; ".join(f"{name} {figures.time(peers[name])}" for name in sorted(peers, key=peers.__getitem__))
        shape += f": **{tokens / ours * 1e6:,.0f} tokens a second**" * bool(tokens)
        lines.append(f"| {operation} | {shape} | {figures.time(ours)} | {beside} |")
    return "\n".join(["| Operation | Shape | µs | Peers, µs |", "|---|---|--:|---|", *lines]) if lines else ""


def paragraphs(rows: list[figures.Row]) -> list[str]:
    """The table and what it was measured on, if there is any of it."""
    devices = dict.fromkeys(entry["run"]["device"] for row in rows for entry in row["entries"].values())
    return [f"On an {' and an '.join(devices)}, in bfloat16, by the host's clock:", table(rows)] if table(rows) else []


def write(rows: list[figures.Row], readme: Path) -> None:
    parts = paragraphs(rows)
    if any(row["name"] == _DELTA.format("backward") for row in rows):
        parts.append(f"![The gated delta rule with backward, beside its peers](docs/{CHART})")
    text = "\n" + "".join(f"{part}\n\n" for part in parts)
    readme.write_text(_GENERATED.sub(lambda _: text, readme.read_text(encoding="utf-8")), encoding="utf-8")
