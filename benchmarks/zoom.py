"""SmolVLM learns to call `zoom` from a few demonstrations, and is then trained with it on Geometry3K.

python benchmarks/zoom.py GEOMETRY3K_FOLDER OUTPUT_FOLDER
"""

import json
import random
import sys
from pathlib import Path

import strop
from strop.episodes.image_files import as_url, opened
from strop.recipes import geo3k

SMALL_TILE = {"do_image_splitting": False, "max_image_size": {"longest_edge": 256}, "image_seq_len": 16}
VISION = {"frozen": True, "processor": SMALL_TILE}
HALVES = [[0, 0, 0.5, 1], [0.5, 0, 1, 1], [0, 0, 1, 0.5], [0, 0.5, 1, 1]]


def demonstrations(folder):
    """The box and the letter are random, so they teach the form and no answer."""
    rng = random.Random(0)
    for row in list(geo3k.problems(folder)) * 4:
        image, box = opened(as_url(row["images"][0])), rng.choice(HALVES)
        crop = image.crop([round(share * size) for share, size in zip(box, image.size * 2, strict=True)])
        messages = [
            {"role": "user", "content": row["problem"]},
            {"role": "assistant", "tool_calls": [{"function": {"name": "zoom", "arguments": {"bbox_2d": box}}}]},
            {"role": "tool", "content": "<image>"},
            {"role": "assistant", "content": f"\\boxed{{{rng.choice('ABCD')}}}"},
        ]
        yield {"messages": messages, "images": [image, crop]}


def main(folder, output):
    recipe = strop.Recipe.load("geo3k")
    data = {"system_prompt": recipe.data.system_prompt, "train": {"use": demonstrations, "args": {"folder": folder}}}
    model = {"path": "HuggingFaceTB/SmolVLM-256M-Instruct", "vision": VISION}
    train = {"steps": 10, "tasks_per_step": 4, "learning_rate": 1e-4}
    same = {"tools": ["zoom"], "tool_format": "tags", "algorithm": "sft"}
    start = strop.train({"model": model, "data": data, "train": train, "output": f"{output}/sft"} | same)

    source = json.dumps({"use": "strop.recipes.geo3k:problems", "args": {"folder": folder}})
    overrides = [f"model={start}", f"model.vision={json.dumps(VISION)}", f"data.train={source}", f"data.eval={source}"]
    overrides += ["rollout={samples_per_task: 8, max_tokens_per_turn: 48}", "eval.samples_per_task=8"]
    overrides += ["train={epochs: null, steps: 12, tasks_per_step: 5, updates_per_step: 1, learning_rate: 2e-5}"]
    run = strop.train(strop.Recipe.load("geo3k", *overrides, f"output={output}/rl"))
    lines = list(map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines()))
    episodes = list(strop.load_episodes(run))
    zoomed = sum(any(segment.images for segment in episode.segments[1:]) for episode in episodes)
    print(f"{zoomed} of {len(episodes)} episodes saw a crop.")
    print(f"The largest gap in a log-probability: {max(line.get('logprob_gap/max', 0) for line in lines):.1g}")
    print("Reward before and after:", [line["eval/reward/mean"] for line in lines if "eval/reward/mean" in line])


if __name__ == "__main__":
    main(*(str(Path(each).resolve()) for each in sys.argv[1:]))
