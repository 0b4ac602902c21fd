"""What a command shows: a live view on a terminal, and plain lines anywhere else. It all goes to standard error."""

import contextlib
import logging
import re
import time
import typing
from collections.abc import Iterator
from datetime import timedelta

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from strop.episodes.episode import CallStatus, Episode, StopReason
from strop.episodes.messages import text_of
from strop.errors import shorten
from strop.runs.folder import Metrics

_BARS = "▁▂▃▄▅▆▇█"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """A model's or a tool's text must not be able to steer the terminal."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


class Display(logging.Handler):
    """It also shows the package's log, each warning once."""

    def __init__(self, console: Console | None = None) -> None:
        super().__init__()
        self._console = console or Console(stderr=True, highlight=False)
        self._warned: set[str] = set()
        self._lines: list[Metrics] = []
        self._first_step = self._last_step = self._done = self._total = 0
        self._phase, self._started, self._seconds_per_step = "", 0.0, 0.0

    @contextlib.contextmanager
    def open(self) -> Iterator["Display"]:
        logger = logging.getLogger("strop")
        with contextlib.ExitStack() as stack:
            stack.callback(logger.setLevel, logger.level)
            stack.callback(logger.removeHandler, self)
            stack.callback(setattr, logger, "propagate", logger.propagate)
            logger.setLevel(logging.INFO)
            logger.addHandler(self)
            logger.propagate = False
            if self._console.is_terminal:
                options = {"transient": True, "redirect_stdout": False, "auto_refresh": True}
                stack.enter_context(Live(console=self._console, get_renderable=self._view, **options))  # type: ignore[arg-type]
            yield self

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            self.say(record.getMessage())
        elif (text := record.getMessage()) not in self._warned:
            self._warned.add(text)
            self.say(f"Warning: {text}", "bold yellow")

    def say(self, text: str, style: str = "") -> None:
        self._console.print(Text(printable(text), style), soft_wrap=True)

    def start(self, step: int, last_step: int) -> None:
        self._lines, self._started = [], 0.0  # a run that has lost a learner starts again
        self._first_step, self._last_step = step, last_step

    def begin(self, phase: str, episodes: int = 0) -> None:
        self._phase, self._done, self._total = phase, 0, episodes

    def advance(self) -> None:
        self._done += 1

    def step(self, line: Metrics, last_step: int) -> None:
        self._started, self._last_step = self._started or time.monotonic() - line["time/step_s"], last_step
        self._lines.append(line)
        self._seconds_per_step = (time.monotonic() - self._started) / len(self._lines)
        parts = [f"step {line['step']:>{len(str(last_step))}}/{last_step}"]
        parts += [f"{title} {line[name]:.3f}" for title, name in _headlines(line).items() if line[name] is not None]
        parts += [f"{line['time/step_s']:5.1f} s", f"{self._time_left()} left"]
        self.say("  ".join(parts + [_counts(line, "stop", StopReason)] * ("entropy" in line)))

    def evaluation(self, metrics: Metrics, step: int) -> None:
        self.say(f"eval at step {step}: {describe_evaluation(metrics)}", "bold")

    def episode(self, title: str, episode: Episode) -> None:
        """Its last user's message, and all that followed the prompt, with the policy's own tokens in bold."""
        self.say(
            f"\n{title} (reward {episode.reward if episode.reward is None else round(episode.reward, 3)})", "underline"
        )
        asked = [text_of(message) for message in episode.messages if message["role"] == "user"]
        self.say(shorten(asked[-1] if asked else "", 600), "cyan")
        text = Text()
        for segment in episode.path(len(episode.segments) - 1 if episode.segments else None):
            if segment.author == "policy" or text:
                text.append(printable(shorten(segment.text, 600)), "bold" if segment.author == "policy" else "dim")
        self._console.print(text, soft_wrap=True)

    def _time_left(self) -> str:
        left = self._last_step - self._first_step - len(self._lines)
        return str(timedelta(seconds=round(left * self._seconds_per_step)))

    def _view(self) -> Group:
        table = Table.grid(padding=(0, 2))
        if self._last_step:
            step = self._first_step + len(self._lines)
            left = f"{self._time_left()} left" if self._lines else ""
            table.add_row(f"step {step}/{self._last_step}", ProgressBar(self._last_step, step, 40), left)
        if self._total:
            table.add_row(self._phase, ProgressBar(self._total, self._done, 40), f"{self._done}/{self._total} episodes")
        elif self._phase:
            table.add_row(self._phase)
        if lines := self._lines[-40:]:
            for title, name in _headlines(lines[-1]).items():
                values = [line.get(name) or 0.0 for line in lines]
                table.add_row(title, _sparkline(values), f"{values[-1]:.2f}")
            table.add_row("calls", _counts(lines[-1], "tools", CallStatus) or "none")
            table.add_row("stops", _counts(lines[-1], "stop", StopReason))
        return Group("", table)


def _headlines(line: Metrics) -> dict[str, str]:
    if "entropy" not in line:  # nothing was sampled
        return {"loss": "loss"}
    titles = {"reward": "reward/mean", "KL to the teacher": "distill", "tool use": "tools/use_rate"}
    return {title: name for title, name in titles.items() if name in line}


def describe_evaluation(metrics: Metrics) -> str:
    if "loss" in metrics:
        return f"loss {metrics['loss']:.3f}, {metrics['episodes']:,} conversations"
    low, high = metrics["reward/low"], metrics["reward/high"]
    parts = [f"reward {metrics['reward/mean']:.3f}" + (f" (95%: {low:.3f} to {high:.3f})" if low is not None else "")]
    parts += [f"{name} {value:.3f}" for name, value in metrics.items() if name.startswith("pass@")]
    parts += [f"tool use {metrics['tools/use_rate']:.0%}", f"{metrics['episodes']:,} episodes"]
    return ", ".join(parts + [f"{metrics['stop/outage']} left out for outages"] * bool(metrics["stop/outage"]))


def describe_comparison(metrics: Metrics) -> str:
    mean, low, high, tasks, better, worse = (
        metrics[f"difference/{name}"] for name in ("mean", "low", "high", "tasks", "better", "worse")
    )
    interval = f" (95%, paired: {low:+.3f} to {high:+.3f})" if low is not None else ""
    sides = [f"{each['weights']}\n  {describe_evaluation(each)}" for each in (metrics, metrics["against"])]
    return "\n".join(
        [*sides, f"difference {mean:+.3f}{interval}; better on {better} and worse on {worse} of {tasks} tasks"]
    )


def _counts(line: Metrics, prefix: str, kinds: object) -> str:
    return ", ".join(f"{kind} {count}" for kind in typing.get_args(kinds) if (count := line[f"{prefix}/{kind}"]))


def _sparkline(values: list[float]) -> str:
    low, high = min(0.0, *values), max(1.0, *values)
    return "".join(_BARS[round((value - low) / (high - low) * (len(_BARS) - 1))] for value in values)
