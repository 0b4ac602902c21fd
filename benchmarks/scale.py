"""How a step grows with its episodes: python benchmarks/scale.py

The model is tiny, so that strop's own bookkeeping is most of what is measured.
"""

import tempfile

import random_model
from step import Contender
from workloads import Workload

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        random_model.save(folder, random_model.TINY)
        sizes = [Workload(tasks, 8, prompt_tokens=256, new_tokens=64, model=folder) for tasks in (16, 160)]
        everyone = [Contender("strop", each.tasks / 40, "with_strop", each, steps=2) for each in sizes]
        while running := [each for each in everyone if not each.times]:
            for each in running:
                each.take_turn()
    for size, each in zip(sizes, everyone, strict=True):
        print(
            f"{size.tasks * size.samples_per_task:6} episodes: {each.step_s:5.1f} s a step, "
            f"{each.peak_bytes / 1e9:.2f} GB at the peak"
        )
