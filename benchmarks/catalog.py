"""Finds the cases that the jaxkern on the path can run, which may be an earlier release."""

import functools
import importlib
import sys

from benchmarks.case import Case


@functools.cache
def cases(suite: str) -> dict[str, Case]:
    """A suite's cases by name, as far as the first that needs a name which the library lacks."""
    found: dict[str, Case] = {}
    try:
        for case in importlib.import_module(suite).cases():
            found[case.name] = case
    except (ImportError, AttributeError) as error:
        print(f"{suite} is left out{f' after {len(found)} cases' * bool(found)}: {error}", file=sys.stderr)
    return found
