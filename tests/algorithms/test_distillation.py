import json
import shutil
from pathlib import Path

import pytest
from support.runs import metrics, steps
from transformers import AutoTokenizer

import strop
from strop.errors import InputError


@pytest.fixture
def student(recipe, teacher):
    """It asks as its teachers were asked, and has no reward."""
    recipe |= {"chat": {"template": str(Path(teacher("11")).parent / "plain.jinja")}}
    recipe["rollout"] = {"samples_per_task": 4, "max_tokens_per_turn": 2}
    del recipe["reward"], recipe["data"]["eval"]
    return steps(recipe, 25, tasks_per_step=6, checkpoint_every_steps=99)


def replies(run):
    return list(strop.load_episodes(run, step=metrics(run)[-1]["step"]))


@pytest.mark.parametrize(
    ("more", "max_lag", "lora"),
    [({}, 0, None), ({"distill": "forward_kl", "distill_top_k": 8}, 0, {"rank": 8}), ({}, 2, None)],
)
@pytest.mark.long
def test_a_student_learns_its_teachers_answer_with_no_reward(student, teacher, more, max_lag, lora):
    student["rollout"]["max_lag"] = max_lag
    student |= {"model": {"path": student["model"], "lora": lora}}
    run = strop.train(student | {"algorithm": {"use": "distill", "teacher": teacher("11"), **more}})
    first, *_, last = metrics(run)
    assert last["distill"] < first["distill"] / 2 and "reward/mean" not in last
    assert not any(each.reply == "11" for each in strop.load_episodes(run, step=1))
    assert sum(each.reply.startswith("1") for each in replies(run)) > (3 if lora else 18)


def test_each_row_learns_from_the_teacher_that_it_names(student, teacher):
    rows = [{"prompt": f"Say {n}", "expert": "ones" if n == 3 else "twos"} for n in (3, 4)]
    teachers = [{"path": teacher("11"), "name": "ones"}, {"path": teacher("22"), "name": "twos"}]
    student |= {"data": {"train": lambda: rows, "teacher_field": "expert"}}
    student["algorithm"] = {"use": "distill", "teacher": teachers, "distill": "forward_kl"}
    episodes = replies(strop.train(steps(student, 40, tasks_per_step=2)))
    assert sum(each.reply == {"ones": "11", "twos": "22"}[each.task["expert"]] for each in episodes) >= 6
    rows.append({"prompt": "Hello", "expert": "two"})
    with pytest.raises(InputError, match=r"row 3: there is no teacher 'two'\. Did you mean 'twos'"):
        strop.train(student)


def test_rewards_count_beside_a_teacher_and_not_under_the_distill_preset(recipe, teacher, tmp_path):
    def first_gradient(use, weight):
        own = {
            "algorithm": {"use": use, "teacher": teacher("11")},
            "reward": {"use": recipe["reward"], "weight": weight},
        }
        return metrics(strop.train(steps(recipe, 1) | own | {"output": str(tmp_path / f"{use}{weight}")}))[1][
            "grad_norm"
        ]

    assert first_gradient("distill", 1) == first_gradient("distill", -1) == pytest.approx(first_gradient("grpo", 0))
    assert first_gradient("grpo", 1) != pytest.approx(first_gradient("grpo", 0))


def test_a_teacher_that_cannot_score_the_students_tokens_is_refused_before_anything_starts(student, tmp_path):
    other = shutil.copytree(student["model"], tmp_path / "other")
    student["algorithm"] = {"use": "distill", "teacher": str(other)}
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 100}))
    with pytest.raises(InputError, match="at most 100 tokens"):
        strop.train(student)
    tokenizer = AutoTokenizer.from_pretrained(other)
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(other)
    with pytest.raises(InputError, match=r"another vocabulary .* '<new>'"):
        strop.train(student)
    assert not Path(student["output"]).exists()
