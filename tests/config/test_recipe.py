import re
from pathlib import Path

import pytest

from strop import Recipe
from strop.algorithms.advantages import CREDITS
from strop.algorithms.losses import LOSSES
from strop.algorithms.presets import PRESETS
from strop.errors import InputError
from strop.settings import Settings

BASE = "model: some/model\ndata:\n  train: train.jsonl\nreward: math\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path)

    def load(text, *overrides):
        Path("project/mine.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Recipe.load("project/mine.yaml", *overrides)

    return load


def test_paths_are_relative_to_the_recipe_and_in_overrides_to_the_working_directory(load, tmp_path):
    recipe = load(BASE + "tools: tools.py:look\n", "data.eval=test.csv")
    assert recipe.model.path == "some/model"
    assert recipe.data.train[0].use == str(tmp_path / "project/train.jsonl")
    assert recipe.tools[0].use == str(tmp_path / "project/tools.py:look")
    assert (recipe.data.eval[0].use, recipe.output) == (str(tmp_path / "test.csv"), str(tmp_path / "runs/mine"))


def test_short_and_long_forms_mix_in_overrides(load):
    overrides = ["model.lora.rank=4", "model=other/model", "reward.weight=2", "tools.1.timeout_s=1e-1", "output=2024"]
    recipe = load(
        BASE + "tools: [calculator, t.py:f]\n",
        *overrides,
        "algorithm.kl_weight=.1",
        "data.system_prompt=Note: be brief",
    )
    assert (recipe.model.path, recipe.model.lora.rank) == ("other/model", 4)
    assert (recipe.reward[0].use, recipe.reward[0].weight) == ("math", 2)
    assert [tool.timeout_s for tool in recipe.tools] == [30, 0.1]
    assert (recipe.algorithm.kl_weight, Path(recipe.output).name) == (0.1, "2024")
    assert recipe.data.system_prompt == "Note: be brief"


def test_a_recipe_saved_on_windows_reads_the_same(load):
    assert load(BASE.replace("\n", "\r\n").encode("utf-8-sig")) == load(BASE.encode("utf-16")) == load(BASE)


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (
            BASE + "train:\n  steps: 3\n  lerning_rate: 1\n",
            [],
            "mine.yaml line 7: train: unknown key 'lerning_rate'. Did you mean 'learning_rate'?",
        ),
        (BASE, ["rolout.max_turns=2"], "unknown key 'rolout'. Did you mean 'rollout'?"),
        (
            BASE + "tools:\n  - calculator\n  - {use: a.py:b, timeout: 1}\n",
            [],
            "line 7: tools.1: unknown key 'timeout'",
        ),
        (BASE + "reward: other\n", [], "line 5: not valid YAML (the key 'reward' appears twice)"),
        (BASE + "train: [\n", [], "not valid YAML"),
        ("model: a/b\n", [], "data: this key is required"),
        ("", [], "a recipe is a mapping"),
        (BASE, ["train.steps=many"], "train.steps: Input should be a valid integer"),
        (BASE, ["train.steps"], "Write key=value"),
        (BASE, ["train.steps=2", "train.epochs=1"], "not both"),
        (BASE, ["train.learning_rate=.nan"], "finite"),
        (BASE, ["rollout.top_p=0.9"], "another distribution"),
        (BASE, ["rollout.top_k=5"], "another distribution"),
        (BASE, ["rollout.temperature=0"], "eval.temperature"),
        (BASE, ["rollout.samples_per_task=1"], "at least 2"),
        (BASE, ["algorithm=dapo", "algorithm.credit=remax", "rollout.samples_per_task=1"], "refill_rounds compares"),
        (BASE, ["algorithm=remax", "rollout.max_lag=1"], "greedy episode of the same weights, so rollout.max_lag must"),
        (BASE, ["algorithm.credit=token_baseline", "rollout.max_lag=2"], "max_lag must be 0"),
        (BASE, ["algorithm=remax", "reward.per=group"], "grades its greedy episode alone"),
        (BASE, ["algorithm=grop"], "Did you mean 'grpo'?"),
        (BASE, ["algorithm=sapo", "algorithm.clip_high=0.3"], "`clip_high` has no effect unless `loss` is clip or"),
        (BASE, ["algorithm.kl_in=reward"], "`kl_in` has no effect unless `kl_weight` is set"),
        (BASE, ["algorithm.correction_cap=3"], "no effect without a lag"),
        (BASE, ["algorithm.reject={token_k1: 2}"], "takes [low, high]"),
        (BASE, ["algorithm.credit=gdpo"], "gdpo needs `parts`"),
        (BASE, ["algorithm=distill"], "needs a `teacher`"),
        (BASE, ["algorithm.teacher=[a/b, c/d]"], "needs a `name` of its own"),
        (BASE, ["algorithm={kl_weight: 1, kl_estimator: k1}"], "Use k1+"),
        (BASE, ["algorithm.distill_estimator=k3"], "`distill_estimator` has no effect unless `teacher` is set"),
        (BASE, ["algorithm={use: distill, teacher: a/b, clip_high: 1}"], "no effect with the credit none"),
        (BASE, ["algorithm={credit: gdpo, parts: {a: 1}}", "reward.weight=-1"], "weights from algorithm.parts"),
        (BASE, ["reward=null"], "reward: this key is required"),
        (BASE, ["data.messages_field=chat"], "is for `strop sft`"),
        (BASE, ["algorithm=sft", "reward=null", "rollout.temperature=0.5"], "rollout.temperature has no effect"),
        (BASE, ["eval.every_steps=5"], "names nothing to evaluate"),
        (BASE, ["tool_format=tags"], "there are no tools"),
        (BASE, ["data.train.split=test"], "is for a hub dataset"),
        (BASE, ["tools.0.timeout_s=1"], "0 entries"),
    ],
)
def test_a_mistake_is_named_with_its_place(load, text, overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(text, *overrides)


def test_the_docs_describe_every_key():
    def subclasses(cls):
        return [each for child in cls.__subclasses__() for each in (child, *subclasses(child))]

    text = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
    described = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", text))))
    assert {*PRESETS, *CREDITS, *LOSSES} - described == set()
    assert {key for section in subclasses(Settings) for key in section.model_fields} - described == set()
