"""SmolLM2-135M learns to use a real tool: the base model, then SFT, then RL, each on the same held-out tasks.

python benchmarks/learn_tools.py python FOLDER
python benchmarks/learn_tools.py search FOLDER xquad.en.json
"""

import json
import math
import random
import sys
from pathlib import Path

import strop
from strop.data.sources import SourceSettings
from strop.services.retrieval.index import Index, build
from strop.tools.built_in.search import format_passages

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# A question, its code, and the ranges of its numbers. SFT demonstrates only the first three.
KINDS = [
    ("What is the greatest common divisor of {a} and {b}?", "import math\nmath.gcd({a}, {b})", 9999, 9999),
    ("What is the sum of the whole numbers from {b} to {a}?", "sum(range({b}, {a} + 1))", 9999, 999),
    ("How many ways are there to choose {b} things from {a}?", "import math\nmath.comb({a}, {b})", 999, 4),
    ("What is the remainder when {a} is divided by {b}?", "{a} % {b}", 999999, 999),
    ("What is {a} to the power of {b}?", "{a} ** {b}", 999, 5),
    ("What is the product of {a} and {b}?", "{a} * {b}", 9999, 999),
]


def problems(count, kinds, held_out):
    """A first number is either held out or trained on."""
    rng = random.Random(f"{held_out}/{len(kinds)}")
    for index in range(count):
        question, code, most_a, most_b = kinds[index % len(kinds)]
        while ((a := rng.randint(most_a // 10, most_a)) % 5 == 0) != held_out:
            pass
        b = rng.randint(max(most_b // 10, 2), most_b)
        if "gcd" in code:  # or 1 would be a good guess
            factor = rng.randrange(11, 99, 10)
            a, b = a * factor, b * factor
        code = code.format(a=a, b=b)
        yield {
            "prompt": question.format(a=a, b=b),
            "code": code,
            "answer": str(eval(code.split("\n")[-1], {"math": math})),
        }


def demonstration(question, tool, arguments, result, answer):
    call = {"function": {"name": tool, "arguments": arguments}}
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": result},
        {"role": "assistant", "content": answer},
    ]
    return {"messages": messages}


def python_task(folder):
    shown = [
        demonstration(row["prompt"], "python", {"code": row["code"]}, row["answer"], f"The answer is {row['answer']}.")
        for row in problems(48, KINDS[:3], False)
    ]
    common = {"tools": ["python"], "tool_format": "tags"}
    sft = {"data": {"train": lambda: shown}, "train": {"steps": 6, "learning_rate": 2e-4}}
    rl = {
        "data": {"train": lambda: problems(600, KINDS, False), "eval": lambda: problems(180, KINDS, True)},
        "reward": "math",
        "rollout": {"max_turns": 2, "max_tokens_per_turn": 48},
        "train": {"steps": 16, "tasks_per_step": 6, "learning_rate": 2e-5},
    }
    return common, sft, rl


def search_task(folder, xquad):
    """Every fourth article's questions are held out. The corpus has the passages of all."""
    articles = json.loads(Path(xquad).read_text())["data"]
    passages = [
        {"title": article["title"].replace("_", " "), "text": each["context"]}
        for article in articles
        for each in article["paragraphs"]
    ]
    (corpus := folder / "corpus.json").write_text(json.dumps(passages))
    train, held_out = [], []
    for number, article in enumerate(articles):
        for question in (each for paragraph in article["paragraphs"] for each in paragraph["qas"]):
            row = {"prompt": question["question"].strip(), "answer": [each["text"] for each in question["answers"]]}
            (train if number % 4 else held_out).append(row)
    random.Random(0).shuffle(train)
    index = Index(build(SourceSettings(use=str(corpus)), None, folder / "index"))
    shown = []
    for row in train[:240]:
        found = format_passages([passage["contents"] for passage, _ in index.hits(row["prompt"], 1)])
        answer = f"<answer>{row['answer'][0]}</answer>"
        shown.append(demonstration(row["prompt"], "search", {"query": row["prompt"]}, found, answer))
    system = "Look the question up with <search>query</search>. Then answer briefly, as <answer>text</answer>."
    tool = {"use": "search", "corpus": str(corpus), "index": str(folder / "index"), "top_k": 1}
    common = {"tools": [tool], "tool_format": "search-r1"}
    sft = {
        "data": {"train": lambda: shown, "system_prompt": system},
        "train": {"steps": 30, "learning_rate": 2e-4, "warmup_steps": 3, "schedule": "linear"},
    }
    rl = {
        "data": {"train": lambda: train[240:], "eval": lambda: held_out, "system_prompt": system},
        "reward": "token_f1",
        "rollout": {"max_turns": 2, "max_tokens_per_turn": 48},
        "train": {"steps": 20, "tasks_per_step": 8, "learning_rate": 1e-5},
        "eval": {"max_tasks": 200},
    }
    return common, sft, rl


def main(task, folder, *more):
    (folder := Path(folder).resolve()).mkdir(parents=True, exist_ok=True)
    common, sft, rl = {"python": python_task, "search": search_task}[task](folder, *more)

    def report(stage, model):
        for temperature in (1, 0):
            evaluation = rl.get("eval", {}) | {"temperature": temperature}
            metrics = strop.evaluate(common | rl | {"model": str(model), "eval": evaluation})
            keys = ("reward/mean", "reward/low", "reward/high", "reward_parts/exact", "tools/use_rate", "tasks")
            line = {"stage": stage, "temperature": temperature} | {key: metrics.get(key) for key in keys}
            print(json.dumps(line), flush=True)

    report("base", MODEL)
    report(
        "sft", start := strop.train(common | sft | {"model": MODEL, "algorithm": "sft", "output": str(folder / "sft")})
    )
    unevaluated = {"data": rl["data"] | {"eval": []}, "eval": {}}
    report("rl", strop.train(common | rl | unevaluated | {"model": str(start), "output": str(folder / "rl")}))


if __name__ == "__main__":
    main(*sys.argv[1:])
