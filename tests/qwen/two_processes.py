"""One of two processes, with two CPU devices each, that take a step of SGD together and save the result."""

import sys

import jax
from jax.sharding import PartitionSpec as P

from jaxkern import qwen
from tests.qwen import cases

if __name__ == "__main__":
    folder, address, count, index = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, int(count), int(index), coordinator_bind_address=address)
    model, want = jax.device_get(cases.model("qwen3_5")), cases.expected("qwen3_5")
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        model = jax.device_put(model, qwen.partition_specs(model, tensor="model", fsdp="data"))
        batch = jax.device_put((want["tokens"], want["targets"]), P("data"))
        descend = lambda model, *batch: jax.tree.map(
            lambda x, dx: x - 100 * dx, model, jax.grad(qwen.loss)(model, *batch)
        )
        qwen.save(jax.jit(descend)(model, *batch), folder)
