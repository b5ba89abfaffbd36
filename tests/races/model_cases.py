"""Like `cases`, for the kernels of `jaxkern.qwen`. They have no `implementation` to choose."""

import dataclasses
import functools

import numpy as np

from jaxkern import qwen
from jaxkern._weights import dense_product
from jaxkern.qwen import mosaic_loss, mosaic_mlp, mosaic_router
from tests.qwen.cases import KERNEL_SIZES
from tests.races.cases import WILD, with_gradients
from tests.weights.cases import normal


def loss(n):
    """Some logits are far enough above their targets' for the second launch to work."""
    head, h = normal(0, 264 * n, 200), normal(1, 254 * n, 200)
    targets = np.random.default_rng(0).integers(len(head), size=len(h), dtype=np.int32)
    targets[:3] = WILD
    return lambda args, **_: mosaic_loss.loss_and_gradients(*args), (head, h, targets)


def mlp(n):
    weights = [normal(seed, *shape) for seed, shape in enumerate([(264 * n, 200), (264 * n, 200), (200, 264 * n)])]
    x, norm = normal(3, 254 * n, 200), normal(4, 200, dtype="float32")
    return with_gradients(lambda x, **_: mosaic_mlp.mlp(1e-6, *x)), ((x, norm, *weights),)


def added(n, rows):
    rows *= n | 1  # An odd multiple, so that its tiles of rows still pair up, or still do not.
    live = np.float32(np.arange(rows)[:, None] % 3)
    args = normal(0, rows, 328), normal(1, 264 * n, 328), normal(2, rows, 264 * n), live
    return lambda args, **_: dense_product.added(*args), args


def router(n):
    config = dataclasses.replace(qwen.Config.from_dict(KERNEL_SIZES), num_experts=9 * n)
    args = normal(0, 3, 128 * n), normal(1, 128 * n), normal(2, 3, 9 * n, dtype="float32")
    return lambda args, **_: mosaic_router.route(config, *args), args


MODEL = {
    "qwen_loss": loss,
    "qwen_mlp": mlp,
    "qwen_added": functools.partial(added, rows=127),
    "qwen_added_in_pairs": functools.partial(added, rows=255),
    "qwen_router": router,
}
