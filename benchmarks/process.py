"""The runner's side of a process that calls `peers.serve`."""

import json
import os
import subprocess
import sys
import threading
import time
from typing import Any


class Process:
    """`python -m module`, with this process's import path."""

    def __init__(self, module: str) -> None:
        self.module = module
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        command, pipe = [sys.executable, "-P", "-m", module], subprocess.PIPE
        self.child: Any = subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0, env=environment)

    @property
    def alive(self) -> bool:
        return self.child.poll() is None

    def ask(self, args: tuple, stage: str, patience: float) -> dict[str, Any]:
        """The answer, or a `failure` if the process ends first. It is killed after `patience` seconds."""
        start, timer = time.monotonic(), threading.Timer(patience, self.child.kill)
        timer.daemon = True
        timer.start()
        try:
            self.child.stdin.write(json.dumps({"args": args, "stage": stage}).encode() + b"\n")
            reply = self.child.stdout.readline()
        except BrokenPipeError:
            reply = b""
        finally:
            timer.cancel()
        if reply.endswith(b"\n"):
            return json.loads(reply)
        status, late = self.child.wait(), time.monotonic() - start >= patience
        cause = f"gave no answer in {patience:g} s" if late else f"ended with status {status}"
        return {"failure": f"{self.module} {cause}, at the {stage} stage"}

    def close(self) -> None:
        self.child.kill()
        self.child.wait()
        self.child.stdin.close()
        self.child.stdout.close()
