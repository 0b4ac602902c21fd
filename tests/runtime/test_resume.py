import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.runs import contents, steps

import strop
from strop.errors import InputError, RewardError, RunError
from strop.learning import optimizer
from strop.learning.single_device import SingleDeviceLearner
from strop.runs.folder import RunFolder
from strop.runtime.stopping import Stopped


def stored(run):
    return {path: path.read_bytes() for path in Path(run).rglob("*") if path.is_file()}


@pytest.mark.parametrize("stride", [pytest.param(17, marks=pytest.mark.long), pytest.param(1, marks=pytest.mark.slow)])
def test_a_run_killed_at_any_point_ends_as_an_unbroken_one(recipe, tmp_path, stride):
    recipe = steps(recipe, 3, checkpoint_every_steps=2, keep_checkpoints=1) | {"eval": {"every_steps": 2}}
    program = [
        sys.executable,
        str(Path(__file__).parents[1] / "support" / "killed.py"),
        json.dumps(recipe),
        str(stride),
    ]
    done = subprocess.run(program, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    expected, killed = contents(recipe["output"]), list(tmp_path.glob("run-killed-*"))
    assert len(killed) > 100 / stride and "Resuming from step 2" in done.stderr and "were moved to" in done.stderr
    for run in killed:
        assert contents(run) == expected, run
        assert not list(run.rglob("*.partial"))


@pytest.mark.parametrize("model", [{}, {"lora": {"rank": 4}}, {"dtype": "bfloat16"}])
def test_a_finished_run_goes_on_with_more_steps_even_after_a_move(recipe, tmp_path, model):
    recipe |= {"model": {"path": recipe["model"], **model}, "algorithm": {"kl_weight": 0.1}, "eval": {"every_steps": 2}}
    unbroken = strop.train(steps(recipe, 5) | {"output": str(tmp_path / "unbroken")})
    strop.train(steps(recipe, 2)).rename(tmp_path / "moved")
    recipe["data"]["train"] = shutil.copy(recipe["data"]["train"], tmp_path / "unbroken.jsonl")
    episodes, *rest = contents(strop.train(steps(recipe, 5) | {"output": str(tmp_path / "moved")}))
    assert rest == list(contents(unbroken)[1:])
    assert [each.segments for each in episodes[0]] == [each.segments for each in strop.load_episodes(unbroken)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_last_whole_step(recipe, tmp_path, number):
    async def reward(episode):
        graded.append(episode)
        if len(graded) == 4 + 2 * 12 + 5:  # in the third step's rollout
            os.kill(os.getpid(), number)
        return len(episode.reply)

    graded, handler = [], signal.getsignal(number)
    recipe = steps(recipe, 5, checkpoint_every_steps=10) | {"reward": reward}
    with pytest.raises(Stopped):
        strop.train(recipe)
    assert signal.getsignal(number) is handler
    [saved] = (tmp_path / "run/checkpoints").iterdir()
    assert saved.name == f"step-{RunFolder(tmp_path / 'run').metrics()[-1]['step']:06d}" < "step-000005"
    assert contents(strop.train(recipe)) == contents(strop.train(recipe | {"output": str(tmp_path / "unbroken")}))


def test_another_experiment_is_refused_with_its_differences_and_nothing_changes(recipe, model_folder, tmp_path):
    before = stored(strop.train(steps(recipe, 1)))
    changes = {
        "model.path: was weights": {"model": model_folder("qwen2")},
        "model.lora: was None": {"model": {"path": recipe["model"], "lora": {}}},
        "data.train: was 12 rows .* is now 4 rows": {"data": {"train": recipe["data"]["eval"]}},
        "reward.0.use: was digits .* is now math": {"reward": "math"},
        "algorithm.kl_weight: was 0.0, is now 0.5": {"algorithm": {"kl_weight": 0.5}},
        "algorithm.advantage: was grpo, is now rloo": {"algorithm": "rloo"},
        "algorithm.importance_sampling: was auto, is now none": {"algorithm": {"correction": "none"}},
        "algorithm.reject: was": {"algorithm": {"reject": {"token_k3": 1}}},
        "algorithm.teacher: was": {"algorithm": {"teacher": recipe["model"]}},
    }
    for message, change in changes.items():
        with pytest.raises(InputError, match=message):
            strop.train(recipe | change)
    source = (tmp_path / "reward.py").read_text()
    (tmp_path / "reward.py").write_text(source.replace("isdigit", "isalpha"))
    with pytest.raises(InputError, match=r"reward\.0\.use"):
        strop.train(recipe)
    assert stored(recipe["output"]) == before
    (tmp_path / "reward.py").write_text("# Only a comment is new.\n" + source)
    assert len(RunFolder(strop.train(recipe)).metrics()) == 4


def test_a_bug_in_the_reward_saves_the_run_and_it_goes_on_once_mended(recipe, tmp_path, capsys):
    source = (
        "seen = []\nasync def digits(episode):\n    seen.append(1)\n    return len(episode.reply) / (len(seen) < {})\n"
    )
    recipe = steps(recipe, 3, checkpoint_every_steps=10)
    (tmp_path / "reward.py").write_text(source.format(20))
    with pytest.raises(RewardError, match="ZeroDivisionError"):
        strop.train(recipe)
    (tmp_path / "reward.py").write_text(source.format(999))
    strop.train(recipe)
    assert "Resuming from step 1.\n  reward.0.use: was" in capsys.readouterr().err


def test_a_full_disk_during_a_save_leaves_the_only_checkpoint(recipe, tmp_path, monkeypatch):
    def fill_up(tensors, file):
        file.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    strop.train(steps(recipe, 1, keep_checkpoints=1))
    before = stored(tmp_path / "run/checkpoints")
    with monkeypatch.context() as patch, pytest.raises(RunError, match="step-000002: No space left on device"):
        patch.setattr(optimizer, "save_file", fill_up)  # simulated
        strop.train(steps(recipe, 2, keep_checkpoints=1))
    assert stored(tmp_path / "run/checkpoints") == before

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)  # a real refusal by the system, inside safetensors
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))
    try:
        with pytest.raises(RunError, match=r"step-000002: .*File too large"):
            strop.train(steps(recipe, 2, keep_checkpoints=1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert stored(tmp_path / "run/checkpoints") == before


def test_a_damaged_checkpoint_is_named_and_an_older_one_is_used(recipe, tmp_path, capsys):
    expected = contents(run := strop.train(recipe))
    os.truncate(run / "checkpoints/step-000003/model/model.safetensors", 1000)
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "rew')
    with pytest.raises(RunError, match=r"step-000003/model/model\.safetensors is damaged"):
        strop.evaluate(run)
    assert contents(strop.train(recipe)) == expected
    assert "is damaged: it is not as it was written. Using step 2 instead." in capsys.readouterr().err
    assert (run / "set-aside/1/checkpoints/step-000003").is_dir()
    for checkpoint in (run / "checkpoints").iterdir():
        (checkpoint / "optimizer.safetensors").unlink()
    with pytest.raises(RunError, match="no intact one"):
        strop.train(recipe)


def test_a_folder_has_one_writer_and_other_folders_are_left_alone(recipe, tmp_path):
    with RunFolder(tmp_path / "run").lock(), pytest.raises(RunError, match="Another process"):
        strop.train(recipe)
    with pytest.raises(InputError, match="not a run"):
        strop.train(recipe | {"output": str(tmp_path)})


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade strop"):
        strop.load_episodes(tmp_path)


def test_a_failure_before_an_update_saves_the_last_step_and_diverged_weights_are_not_saved(
    recipe, tmp_path, monkeypatch
):
    real, calls = SingleDeviceLearner._run, []

    def out_of_memory_at_step_3(self, batch, *rest):  # simulated
        calls.append(batch)
        if len(calls) == 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(self, batch, *rest)

    monkeypatch.setattr(SingleDeviceLearner, "_run", out_of_memory_at_step_3)
    recipe = steps(recipe, 9, checkpoint_every_steps=10, keep_checkpoints=1)
    with pytest.raises(RunError, match="micro_batch_tokens"):
        strop.train(recipe)
    with pytest.raises(RunError, match="diverged"):
        strop.train(steps(recipe, 9, learning_rate=1e38))
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-000002"]
