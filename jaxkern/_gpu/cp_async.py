"""Copies from global to shared memory that each thread starts for itself, and that run in the background.

A load into registers is hard to start early: ptxas moves it down towards its first use. These copies hold no registers,
stay in flight across the steps of a loop, and are waited for a group at a time. `rows.fetch` starts them too.
"""

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._gpu import instructions, lanes, ptx, smem, warps
from jaxkern._gpu.ptx import Ref, Register


def copy(
    ref: Ref, index: lanes.Index, scratch: Ref, place: smem.Place, nbytes: int, where: jax.Array,
    *, fill: bool = False, l1: bool = False,
) -> None:  # fmt: skip
    """Each thread for which `where` holds starts to copy 4 or 16 aligned bytes of a kernel input.

    With `fill`, the other threads write zeros. `l1` caches data that will be read again. Only the twin needs `scratch`.
    """

    def emit(address: Register, offset: int, target: list, flag: list) -> None:
        instructions.copy_async((target[0], place[1]), (address, offset), nbytes, flag[0], fill=fill, l1=l1)

    lanes.access(emit, ref, ptx.read_only(), index, [place[0], where])


def commit() -> None:
    """Makes a group of the copies that started since the last group."""
    ptx.statement("cp.async.commit_group;")


def wait(later: int = 0, *, warpgroup: bool = False) -> None:
    """Waits for all groups but the last `later`. The warp may then read them, or the `warpgroup` and its wgmma."""
    ptx.statement(f"cp.async.wait_group {later};")
    plgpu.commit_smem() if warpgroup else warps.synchronize()


def show_to_wgmma() -> None:
    """Lets this warp's wgmma read copies that another warpgroup waited for, once a barrier has told of them.

    The fence waits for the thread's own accesses, so in the warpgroup that copies it would drain the later groups too.
    """
    ptx.statement("fence.proxy.async.shared::cta;")


def hold_order() -> None:
    """Keeps ptxas from moving instructions across this point: it would hoist a `wait` above the work meant to hide it.

    The instruction signals a performance counter, and does nothing else.
    """
    ptx.statement("pmevent 0;")
