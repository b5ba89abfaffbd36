"""Counters in global memory, by which one block's copies wait for another's.

The GPU may start blocks in any order, and hold as few as one at a time. So blocks choose their work by `take_ticket`,
and each waits only for lower tickets. Those belong to blocks that have started, and the lowest unfinished one waits for
nobody, so there is no deadlock.
"""

from typing import Any

import jax

from jaxkern._gpu import ptx, roles
from jaxkern._gpu.ptx import Fragments, Ref


def _address(counters: Any, index: Fragments) -> ptx.Register:
    return ptx.global_address(counters, (ptx.raw(index * 4), 1))


def take_ticket(counters: Ref, index: jax.Array, blocks: int, ticket: Ref) -> None:
    """Sets the shared `ticket[0]` to the number of earlier callers. The last of `blocks` resets the counter."""
    text = f"""{{
        .reg .pred p; .reg .u32 ticket;
        setp.eq.u32 p, $2, 0;
        @p atom.relaxed.gpu.global.inc.u32 ticket, [$0], {blocks - 1};
        @p st.shared.u32 [$1], ticket;
    }}"""

    def body(counters: Any, index: Fragments, ticket: Any) -> None:
        warp, lane = ptx.warp_and_lane()
        ptx.asm(text, [_address(counters, index), ptx.raw(ptx.shared_address(ticket)), ptx.raw(warp | lane)])

    ptx.inline(body, (counters, ptx.writable()), (index, ptx.SCALAR), (ticket, ptx.writable()))


def publish(counters: Ref, index: jax.Array, count: jax.Array) -> None:
    """Sets a counter. Call it after `wait_smem_to_gmem` has waited for the writes that it counts."""
    text = """{
        .reg .pred p;
        setp.eq.u32 p, $2, 127;
        @p fence.proxy.async.global;
        @p st.release.gpu.global.s32 [$0], $1;
    }"""

    def body(counters: Any, index: Fragments, count: Fragments) -> None:
        warp, lane = ptx.warp_and_lane()
        ptx.asm(text, [_address(counters, index), ptx.raw(count), ptx.raw(warp * 32 + lane)])

    ptx.inline(body, (counters, ptx.writable()), (index, ptx.SCALAR), (count, ptx.SCALAR))


def wait(counters: Ref, index: jax.Array, count: jax.Array) -> None:
    """Waits until a counter reaches `count`. Copies that start afterwards see the writes that it counts."""
    # One warp polls, and sparingly, which leaves the others more of the SM.
    text = """{
        .reg .pred p; .reg .s32 seen;
        setp.ne.u32 p, $2, 0;
        @p bra DONE;
        AGAIN: ld.relaxed.gpu.global.s32 seen, [$0];
        setp.lt.s32 p, seen, $1;
        @p nanosleep.u32 200;
        @p bra AGAIN;
        ld.acquire.gpu.global.s32 seen, [$0];
        fence.proxy.async.global;
        DONE:
    }"""

    def body(counters: Any, index: Fragments, count: Fragments) -> None:
        ptx.asm(text, [_address(counters, index), ptx.raw(count), ptx.raw(ptx.warp_and_lane()[0])])

    ptx.inline(body, (counters, ptx.writable()), (index, ptx.SCALAR), (count, ptx.SCALAR))
    roles.synchronize()
