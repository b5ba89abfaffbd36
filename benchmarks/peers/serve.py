"""The side of a process that answers the runner: one line of JSON in, one out.

| Stage | Answer |
|---|---|
| `compile` | Any facts about the program. Other processes are at work, so it should take little of the GPU's memory |
| `time` | `error`, and `us` from `benchmarks.clock`. The GPU is this process's alone |
| `profile` | `kernel_us`. It follows the `time` stage of every case in the process |
"""

import json
import os
import sys
from collections.abc import Callable
from typing import Any


def serve(answer: Callable[..., dict[str, Any]], release: Callable[[], None] = lambda: None) -> None:
    """Replies with `answer(*args, stage=)`, after `release` has given the GPU's memory back.

    An error ends the process, since it may have broken the CUDA context.
    """
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)  # Compilers print too.
        for request in map(json.loads, sys.stdin):
            reply = answer(*request["args"], stage=request["stage"])
            release()
            print(json.dumps(reply), file=replies, flush=True)
