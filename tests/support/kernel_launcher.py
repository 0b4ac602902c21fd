"""Compiles the paged kernels for cards that are not there, through Triton's own launcher and with strop's constants.

Reads cases as JSON from its argument, and prints what each takes. It needs a process without Triton's interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from strop.models.attention import kernels, paged


class Driver:
    """A STAND-IN. Each architecture is a device of its own, since Triton keeps kernels by device."""

    architecture = 0

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device=None):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


def measure(architecture, heads, key_heads, size, splits, group_size=None):
    driver.architecture, rows = architecture, 32
    query, key = (torch.empty(rows, count, size, dtype=torch.bfloat16) for count in (heads, key_heads))
    plan, addresses = torch.empty(paged.PLAN_ROWS, rows, dtype=torch.int64), torch.empty(4, dtype=torch.int64)
    outputs = paged._allocate(query, key, key, plan, addresses, splits)
    kernels.launch(query, key, key, plan, addresses, *outputs, 0, 0.1, group_size or paged.max_group(heads, key_heads))
    attend = compiled[-1]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(attend.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    found = {"shared": attend.metadata.shared, "spilled": int(re.search(r"STACK:(\d+)", usage)[1])}
    return found | {"tensor_cores": "mma" in attend.asm["ptx"], "wide_loads": "cp.async.cg" in attend.asm["ptx"]}


if __name__ == "__main__":
    triton.runtime.driver.set_active(driver := Driver())
    compiled, run = [], JITFunction.run
    JITFunction.run = lambda kernel, *args, **named: compiled.append(run(kernel, *args, **named | {"warmup": True}))
    print(json.dumps([measure(*case) for case in json.loads(sys.argv[1])]))
