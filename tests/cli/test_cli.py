import io
import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import jsonschema
import yaml
from rich.console import Console
from support import trees

import strop as package
from strop.config.recipe_files import built_in_recipes, read
from strop.reporting.metrics import summarize
from strop.reporting.terminal import Display


def test_help_and_recipes_need_no_torch():
    program = "import sys, strop.cli.main; strop.Recipe.load('calculator'); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
    assert "export" in subprocess.check_output([sys.executable, "-m", "strop", "--help"], text=True)


def test_train_eval_and_export(strop, recipe):
    Path("mine.yaml").write_text(yaml.safe_dump(recipe))
    status, _, said = strop("train", "mine.yaml", "train.steps=2")
    assert status == 0 and "step 2/2" in said and "Before training" in said and "After step 2" in said
    status, output, said = strop("eval", "run", "--json", "--step", "1", "eval.samples_per_task=2")
    result = json.loads(output)
    assert (status, result["episodes"]) == (0, 8) and {"reward/mean", "pass@2"} <= result.keys()
    assert "step-000001" in said
    assert "That is the recipe's model" in strop("eval", "mine.yaml")[2]
    assert strop("export", "run", "out")[0] == 0 and Path("out/model.safetensors").exists()
    for arguments in (
        ("export", "run", "out"),
        ("export", "run", "new", "--step", "9"),
        ("train", "mine.yaml", "seed=1"),
    ):
        assert strop(*arguments)[0] == 2


def test_check_needs_no_weights_and_shows_a_row_as_the_model_sees_it(strop, recipe):
    recipe["model"] = str(shutil.copytree(recipe["model"], "bare", ignore=shutil.ignore_patterns("*.safetensors")))
    Path("mine.yaml").write_text(yaml.safe_dump(recipe | {"tools": ["calculator"], "reward": "exact_match"}))
    status, _, said = strop("check", "mine.yaml")
    assert status == 0 and '"name": "calculator"' in said and "<|im_start|>user\nSay 0<|im_end|>" in said
    assert "gold answers pass" in said and "memory" in said and "disk" in said
    Path("bad.py").write_text("def score(episode):\n    return episode.task['gold']\n")
    mistakes = {
        "reward=bad.py:score": 'bad.py", line 2',
        "reward=maths": "Did you mean 'math'?",
        "data.answer_field=gold": "train.jsonl line 1: the row has no field 'gold'",
        "data.train=none.jsonl": "there is no file",
        "model=./none": "there is no folder",
        "rollout.max_context_tokens=9999": "at most 2,048",
        "device=cuda:99": "is not there",
    }
    for override, message in mistakes.items():
        status, _, said = strop("check", "mine.yaml", override)
        assert (status, message in said) == (2, True), said


def test_sft_and_its_check(strop, model_folder):
    Path("talk.csv").write_text(
        'messages\n"[{""role"": ""user"", ""content"": ""Hi""}, {""role"": ""assistant"", ""content"": ""Ho""}]"\n'
    )
    Path("cold.yaml").write_text(f"model: {model_folder()}\ndata: {{train: talk.csv}}\n")
    status, _, said = strop("check", "cold.yaml", "algorithm=sft")
    assert status == 0 and "Hi<|im_end|>\n<|im_start|>assistant\n⟦<think>\n\n</think>\n\nHo<|im_end|>⟧" in said
    status, _, said = strop("sft", "cold.yaml")
    assert status == 0 and "step 1/1  loss " in said and strop("export", "runs/cold", "out")[0] == 0
    assert strop("sft", "calculator", "algorithm=rloo")[0] == strop("eval", "runs/cold")[0] == 2


def test_the_starter_project_checks_and_is_never_overwritten(strop):
    assert strop("init", "project")[0] == 0
    status, _, said = strop("check", "project/recipe.yaml")
    assert status == 0 and "gold answers pass" in said
    assert strop("init", "project")[0] == 2


def test_the_live_view_shows_progress_and_prints_a_models_text_harmlessly():
    episode = trees.simple([1], [2], reward=1.0)
    episode.messages = [{"role": "user", "content": "[bold]\x1b]0;title\x07"}]
    screen = io.StringIO()
    with Display(Console(file=screen, force_terminal=True, width=100, _environ={"TERM": "xterm"})).open() as display:
        display.start(0, 4)
        display.begin("sampling", 8)
        display.advance()
        display.step({"step": 1, "entropy": 1.0, "time/step_s": 60.0} | summarize([[episode]]), 4)
        display.episode("Before", episode)
    for text in ("step 1/4", "0:03:00 left", "1/8 episodes", "tool use", "finished 1", "[bold]\\x1b]0;title\\x07"):
        assert text in screen.getvalue()


def test_the_version_and_the_api_can_be_found(strop):
    declared = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["version"]
    assert strop("--version")[:2] == (0, f"strop {declared}\n") and package.__version__ == declared
    assert set(dir(package)) == {*package.__all__, "__version__"}


def test_an_editor_finds_the_schema_and_it_accepts_recipes_as_they_are_written(strop):
    assert strop("init", "project")[0] == 0
    first_line = Path("project/recipe.yaml").read_text().splitlines()[0]
    text = Path("project", first_line.removeprefix("# yaml-language-server: $schema=")).read_text()
    assert strop("schema")[:2] == (0, text)
    jsonschema.Draft202012Validator.check_schema(schema := json.loads(text))
    validator = jsonschema.Draft202012Validator(schema)
    root = Path(__file__).parents[2]
    files = [
        *built_in_recipes().values(),
        *root.glob("examples/*/*.yaml"),
        *root.glob("tests/release/*/files/*/recipe.yaml"),
    ]
    for file in ["project/recipe.yaml", *files]:
        validator.validate(read(file)[1])
    starter = read("project/recipe.yaml")[1]
    for mistake in (
        {"trian": {}},
        {"train": {"steps": 0}},
        {"tool_format": "hermez"},
        {"tools": [{"use": "calculator", "corpus": "a.jsonl"}]},
        {"model": {"lora": 8}},
    ):
        assert not validator.is_valid(starter | mistake), mistake
