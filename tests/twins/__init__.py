"""Plain twins of the primitives in `jaxkern._gpu` that the interpreter cannot run. `tests/gpu/` compares the two."""

import contextlib
from unittest import mock

from tests.twins import callbacks, lanes, memory, products, tiles

TWINS = lanes.TWINS | memory.TWINS | products.TWINS | tiles.TWINS  # For each module, the twins by name.


@contextlib.contextmanager
def install():
    with contextlib.ExitStack() as stack:
        for module, twins in TWINS.items():
            stack.enter_context(mock.patch.multiple(module, **twins))
        stack.enter_context(callbacks.install())
        yield
