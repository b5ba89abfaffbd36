"""The opening of the performance page: the headlines, and a count of the cases that are won and lost."""

import re

from benchmarks import figures, headlines
from benchmarks.case import OURS

_NOISE = 1.03  # Closer times than this are level.


def _ratios(rows: list[figures.Row]) -> list[float]:
    """Our time over the fastest peer's, for the cases that have both."""
    times = [{name: entry["us"] for name, entry in row["entries"].items() if "us" in entry} for row in rows]
    return [case.pop(OURS) / min(case.values()) for case in times if OURS in case and len(case) > 1]


def _losses(title: str, rows: list[figures.Row]) -> str:
    ratios = _ratios([row for row in rows if row["table"]["title"] == title])
    if not (lost := [ratio for ratio in ratios if ratio > _NOISE]):
        return ""
    anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
    return f"- [{title}](#{anchor}): slower in {len(lost)} of {len(ratios)}, taking up to {max(lost):.2f}× the time."


def text(rows: list[figures.Row]) -> str:
    if not rows:
        return "Nothing has been measured by this method yet."
    parts, ratios = headlines.paragraphs(rows), _ratios(rows)
    if ratios:
        won, lost = sum(ratio < 1 / _NOISE for ratio in ratios), sum(ratio > _NOISE for ratio in ratios)
        parts.append(
            f"Cases with a peer: {len(ratios)}. Against the fastest peer of each, jaxkern is faster in {won}, "
            f"within 3% in {len(ratios) - won - lost} and slower in {lost}. For some, the only peer is plain XLA."
        )
        titles = dict.fromkeys(row["table"]["title"] for row in rows)
        parts.append("\n".join(filter(None, (_losses(title, rows) for title in titles))))
    if failed := sum("us" not in row["entries"][OURS] for row in rows):
        parts.append(f"Cases in which jaxkern failed: {failed}.")
    return "\n\n".join(filter(None, parts))
