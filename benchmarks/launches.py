"""Compiles the click model's train step for an H100, and counts what it would launch.

Run `python -m benchmarks.launches` after `pip install ".[cuda]"`. It needs no GPU, and so shows no
speed. It fails if the step has more than 60 launches, or 10 more with four times the fields, or
does not update its tables in place.
"""

import collections
import os
import re
import sys

os.environ |= {"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1", "JAX_PLATFORMS": "cpu"}
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_autotune_level=0"

import jax
from jax.experimental import topologies

from benchmarks import clicklog, steps
from benchmarks.spec import BUCKETS, DIMENSION, WORDS

BATCH_SIZE, MOST_LAUNCHES, MOST_FURTHER = 8192, 60, 10
H100 = """
platform_name: "CUDA" device_description_str: "H100"
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}"""


def compile_step(fields, **config):
    words = [f"C{i}" for i in range(fields)]
    program, rows = steps.program(words, **config), clicklog.generate(BATCH_SIZE, words=words)
    batch = program.encode(rows, rows["label"])
    machine = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1")
    there = jax.sharding.SingleDeviceSharding(machine.devices[0])
    arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there),
        (program.init(jax.random.key(0), batch), batch),
    )
    step = jax.jit(program.train_step, donate_argnums=0, compiler_options=program.compiler_options)
    return step.lower(*arguments).compile()


def describe(executable):
    text, memory = executable.as_text(), executable.memory_analysis()
    entry = text[text.index("ENTRY") :]
    kinds = collections.Counter(re.findall(r"= .*? ([a-z-]+)\(", entry))
    return {
        "launches": sum(kinds[kind] for kind in ("fusion", "custom-call", "copy", "sort")),
        "loops": kinds["while"],
        "scatters": text.count(" scatter("),
        "temporary MB": memory.temp_size_in_bytes >> 20,
        "MB not in place": (memory.output_size_in_bytes - memory.alias_size_in_bytes) >> 20,
    }


def main():
    fields = len(WORDS)
    cases = {
        "device": (fields, {"routing": "device"}),
        "device, four times the fields": (4 * fields, {"routing": "device"}),
        "device, bfloat16": (fields, {"routing": "device", "precision": "bfloat16"}),
        "device, deterministic": (fields, {"routing": "device", "deterministic": True}),
        "host": (fields, {"routing": "host"}),
    }
    found = {}
    for name, (count, config) in cases.items():
        found[name] = describe(compile_step(count, **config))
        print(f"{name}: {found[name]}", flush=True)
    usual, wide = list(found.values())[:2]
    stack_megabytes = 4 * fields * BUCKETS * DIMENSION >> 20
    copies = usual["MB not in place"] or usual["temporary MB"] >= stack_megabytes
    further = wide["launches"] - usual["launches"]
    if usual["launches"] > MOST_LAUNCHES or further > MOST_FURTHER or usual["loops"] or copies:
        sys.exit("The step launches too much, or copies its tables.")


if __name__ == "__main__":
    main()
