"""Writes the tutorial's files and runs its commands, in its order."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.scripted import SMOL
from support.servers import ask, started

PAGE = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()
BLOCK = re.compile(r"(?:`(\S+)`:\n\n)?```(\w+)\n(.*?)```", re.S)


def follow(page):
    """Returns what each command printed, and what the page says that it prints."""
    outputs, promised, hosts = [], [], {}
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with contextlib.ExitStack() as servers:
        for file, language, text in BLOCK.findall(page):
            if file:
                with open(file, "a") as target:
                    target.write(text)
            elif language == "text":
                promised.append((text, outputs[-1]))
            for command in re.split(r"\n(?=\S)", text.strip()) if language == "sh" else ():
                if command.endswith("&"):  # on any free port
                    *words, port = shlex.split(command)[1:-1]
                    hosts[port] = servers.enter_context(started(*words, 0)).url.removesuffix("/v1")
                    continue
                command = re.sub(r"http://127.0.0.1:(\d+)", lambda url: hosts[url[1]], command)
                done = subprocess.run(command, shell=True, env=environment, capture_output=True, text=True)
                print(f"$ {command}\n{done.stderr}{done.stdout}")
                assert done.returncode == 2 * command.endswith("# fails")
                outputs.append(done.stderr + done.stdout)
        assert ask(f"{hosts['8080']}/api/0/episodes")[1]["total"] > 0
    return outputs, promised


@pytest.mark.long
def test_the_commands_work_on_a_tiny_model(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outputs, promised = follow(PAGE.replace(SMOL, model_folder()))
    assert promised[0][0].strip() in promised[0][1] and Path("support-model/model.safetensors").exists()
    for words in ("verdicts changed", "Resuming from step 3", "95%, paired", '"object":"chat.completion"'):
        assert any(words in output for output in outputs)


@pytest.mark.slow
def test_the_story_comes_true_with_the_real_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outputs, _ = follow(PAGE)
    low = re.search(r"paired: ([-+][\d.]+)", "".join(outputs))[1]
    assert float(low) > 0 and '"content":"It is delayed."' in outputs[-1]
