"""Collects a group of episodes for each task, to train on or to evaluate."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from strop.agents.policy import Rules, derive_seed
from strop.data.tasks import Task
from strop.episodes.episode import Episode
from strop.errors import RunError
from strop.runs.folder import Metrics
from strop.sampling.sampler import Sampler
from strop.training.display import Display
from strop.training.setup import Setup
from strop.training.summary import Groups, flat, summarize_evaluation
from strop.workers.tasks import together


@dataclass(frozen=True)
class Rollout:
    setup: Setup
    sampler: Sampler
    display: Display

    async def for_training(self, tasks: Sequence[Task], step: int, position: int) -> Groups:
        self.display.begin("sampling", len(tasks) * (samples := self.setup.recipe.rollout.samples_per_task))
        return await self._collect(dict(enumerate(tasks, position)), samples, self.setup.rules, step, "train")

    async def evaluate(self, tasks: Sequence[Task], step: int) -> tuple[Groups, Metrics]:
        settings = self.setup.recipe.eval
        self.display.begin("evaluating", len(tasks) * settings.samples_per_task)
        groups = await self._collect(
            dict(enumerate(tasks)), settings.samples_per_task, self.setup.eval_rules, step, "eval"
        )
        return groups, summarize_evaluation(groups, settings.pass_reward)

    async def _collect(self, tasks: dict[int, Task], samples: int, rules: Rules, step: int, split: str) -> Groups:
        async def group(number: int) -> list[Episode]:
            seeded = replace(rules, params=replace(rules.params, seed=derive_seed(rules.params.seed, split, number)))
            episodes = await self.setup.runner.group(self.sampler, tasks[number], samples, seeded, self.display.advance)
            for episode in episodes:
                episode.step, episode.group = step, number
            return episodes

        groups = await together(map(group, tasks))
        episodes = flat(groups)
        causes = Counter(episode.notes["outage"] for episode in episodes if episode.stop_reason == "outage")
        if causes.total() > self.setup.recipe.rollout.max_outage_share * len(episodes):
            raise RunError(
                f"{causes.total()} of {len(episodes)} episodes ended in an outage, more than "
                f"`rollout.max_outage_share` allows. The commonest cause: {causes.most_common(1)[0][0]}"
            )
        return groups
