"""Gets a group of episodes for a task, to train on or to evaluate."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from typing import Any

from strop.agents.rules import Rules
from strop.agents.runner import Plays
from strop.agents.transcript import sampled_turn
from strop.algorithms.credit import GREEDY_PART
from strop.data.conversations import Conversation
from strop.data.tasks import Task
from strop.episodes.episode import Episode, Segment, scored
from strop.errors import RunError
from strop.runs.folder import Metrics
from strop.runs.journal import Journal
from strop.sampling.sampler import Sampler
from strop.training.display import Display
from strop.training.setup import Setup
from strop.training.summary import Groups, flat, summarize_evaluation
from strop.workers.tasks import together

_PROBE_TOKENS = 8


@dataclass(frozen=True)
class Rollout:
    setup: Setup
    sampler: Sampler
    display: Display
    runner: Plays

    def announce(self, tasks: int) -> None:
        rollout = self.setup.recipe.rollout  # with a lag, the episodes that end now may be another step's
        self.display.begin("sampling", 0 if rollout.max_lag else tasks * rollout.samples_per_task)

    async def group(self, number: int, task: Task) -> list[Episode]:
        recipe, rules = self.setup.recipe, self.setup.rules.reseeded("train", number)
        done = bool if recipe.rollout.max_lag else self.display.advance
        playing = self._play(number, task, recipe.rollout.samples_per_task, rules, done)
        if self.setup.algorithm.credit != "remax":
            return await playing
        greedily = replace(rules, params=replace(rules.params, temperature=0))
        episodes, [greedy] = await together([playing, self._play(number, task, 1, greedily, bool)])
        for episode in scored(episodes):
            if greedy.reward is None:
                episode.mark_outage(f"its task's greedy episode: {greedy.notes['outage']}")
            else:
                episode.reward_parts[GREEDY_PART] = greedy.reward
        return episodes

    async def evaluate(self, tasks: Sequence[Task], journal: Journal | None = None) -> tuple[Groups, Metrics]:
        settings, rules = self.setup.recipe.eval, self.setup.eval_rules
        done = journal.groups if journal else {}

        async def group(number: int, task: Task) -> list[Episode]:
            if number in done:
                return done[number]
            seeded = rules.reseeded("eval", number)
            episodes = await self._play(number, task, settings.samples_per_task, seeded, self.display.advance)
            if journal:
                journal.add(episodes)
            return episodes

        self.display.begin("evaluating", (len(tasks) - len(done)) * settings.samples_per_task)
        groups = await together(starmap(group, enumerate(tasks)))
        self.check_outages(flat(groups))
        is_graded = bool(self.setup.recipe.reward)
        return groups, summarize_evaluation(groups, settings.pass_reward) if is_graded else {"episodes": len(groups)}

    async def probes(self, episodes: Sequence[Episode], version: int) -> list[Episode]:
        """If older weights sampled all of a step's tokens, a few fresh ones to compare sampler and learner on."""
        sampled = [episode for episode in scored(episodes) if any(turn.versions for turn in episode.turns)]
        if not sampled or any(episode.has_tokens_of(version) for episode in sampled):
            return []
        ids, turn = next(sampled[0].turns_in_context())
        prompt, params = ids[: -len(turn.ids)], self.setup.rules.reseeded("probe", version).params
        fresh = await self.sampler.generate(prompt, replace(params, max_tokens=min(_PROBE_TOKENS, len(turn.ids))))
        return [Episode({}, reward=0.0, segments=[Segment(None, "prompt", tuple(prompt)), sampled_turn(0, fresh, "")])]

    def check_outages(self, episodes: Sequence[Episode]) -> None:
        causes = Counter(episode.notes["outage"] for episode in episodes if episode.stop_reason == "outage")
        if causes.total() > self.setup.recipe.rollout.max_outage_share * len(episodes):
            raise RunError(
                f"{causes.total()} of {len(episodes)} episodes ended in an outage, more than "
                f"`rollout.max_outage_share` allows. The commonest cause: {causes.most_common(1)[0][0]}"
            )

    async def _play(
        self, number: int, task: Task, samples: int, rules: Rules, done: Callable[[], Any]
    ) -> list[Episode]:
        if isinstance(task, Conversation):
            episodes = [self.setup.demonstrate(task)]
        else:
            episodes = await self.runner.group(self.sampler, task, samples, rules, done)
        for episode in episodes:
            episode.group = number
        return episodes
