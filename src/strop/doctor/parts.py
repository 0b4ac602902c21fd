"""The optional parts: the sandbox, inference servers, and the extras."""

import importlib.metadata
import shutil
import time
from collections.abc import Iterator

from packaging.requirements import Requirement

from strop.doctor.finding import Finding
from strop.errors import InputError
from strop.plugins import version_of
from strop.sampling.servers.server import Server
from strop.sampling.servers.sglang import Sglang
from strop.sampling.servers.vllm import Vllm
from strop.sandbox.local import Launcher
from strop.sandbox.settings import SandboxSettings

_FOR_CONTRIBUTORS = ("test", "lint")


def try_sandbox() -> Finding:
    started = time.perf_counter()
    try:
        Launcher.that_works(SandboxSettings())
    except InputError as error:
        problem, _, choices = str(error).removeprefix("sandbox: ").partition(" Choose one:")
        return Finding("the sandbox", "failed", problem, f"Choose one:{choices}")
    return Finding("the sandbox", "ok", "Python ran in bubblewrap.", seconds=time.perf_counter() - started)


def find_servers() -> Iterator[Finding]:
    """They are not started: that takes a model and minutes, and a run checks its servers itself."""
    servers: dict[str, type[Server]] = {"vllm": Vllm, "sglang": Sglang}
    for name, server in servers.items():
        oldest = ".".join(map(str, server.OLDEST))
        if version := version_of(name):
            is_new_enough = Requirement(f"{name}>={oldest}").specifier.contains(version, prereleases=True)
            cure = "" if is_new_enough else f"pip install '{name}>={oldest}'"
            yield Finding(name, "ok" if is_new_enough else "failed", f"{version} is installed.", cure)
        elif shutil.which(name):
            yield Finding(name, "ok", "Its command is on the PATH, from another environment.")
        else:
            yield Finding(name, "absent", cure="Install it in an environment of its own, and set `sampler.command`.")


def find_extras() -> Iterator[Finding]:
    metadata = importlib.metadata.metadata("strop")
    optional = [each for each in map(Requirement, metadata.get_all("Requires-Dist") or ()) if each.marker]
    for extra in metadata.get_all("Provides-Extra") or ():
        if extra in _FOR_CONTRIBUTORS:
            continue
        needed = [each for each in optional if each.marker and each.marker.evaluate({"extra": extra})]
        found = [(each, version_of(each.name)) for each in needed]
        name, cure = f"the extra {extra}", f"In strop's folder: pip install '.[{extra}]'"
        wrong = [(each, has) for each, has in found if has and not each.specifier.contains(has, prereleases=True)]
        if not all(has for _, has in found):
            yield Finding(name, "absent", cure=cure)
        elif wrong:
            detail = " ".join(f"It needs {each.name}{each.specifier}, and has {has}." for each, has in wrong)
            yield Finding(name, "failed", detail, cure)
        else:
            yield Finding(name, "ok", ", ".join(f"{each.name} {has}" for each, has in found))
