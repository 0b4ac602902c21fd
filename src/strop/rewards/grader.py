"""The `Grader`, which runs a recipe's rewards on episodes and stores their weighted sum."""

import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Sequence

from strop.episodes.episode import Episode, scored
from strop.errors import RewardError
from strop.rewards.built_in import reward_for
from strop.rewards.reward import Context, Reward, RewardSettings
from strop.rewards.verdict import Verdict
from strop.workers.tasks import enter_concurrently, together


class Grader:
    """All of a recipe's rewards. Call `grade_episode` as each episode ends, and `grade_group` once its group has.

    The context's services must not be those of the tools: a sandbox that has held a task's tests never serves the
    policy.
    """

    def __init__(self, settings: Sequence[RewardSettings], context: Context) -> None:
        self.services = context.services
        self.rewards = [reward_for(entry, context) for entry in settings]
        _number_namesakes(self.rewards)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Start the rewards' workers and services, and stop them on exit."""
        async with self.services.running(), enter_concurrently(reward.pool.running() for reward in self.rewards):
            yield

    async def grade_episode(self, episode: Episode) -> None:
        """Set the episode's reward to what its tools gave, plus the rewards that grade one episode at a time."""
        if episode.stop_reason != "outage":
            episode.reward = sum(episode.reward_parts.values(), 0.0)  # so far, the only parts are the tools'
            await self._grade([episode], "episode")

    async def grade_group(self, group: Sequence[Episode]) -> None:
        """Add the rewards that grade a whole group, and then apply the required ones. The rewards are then final."""
        gradable = [episode for episode in group if episode.stop_reason != "outage"]
        if gradable:
            await self._grade(gradable, "group")
        for episode in scored(group):
            self._enforce_required(episode)

    def _enforce_required(self, episode: Episode) -> None:
        """Give an episode that fails required rewards their weighted scores, and nothing else."""
        penalties = []
        for reward in self.rewards:
            score = episode.reward_parts.get(reward.name, 0.0)
            if reward.is_required and score < 0:
                penalties.append(reward.settings.weight * score)
        if penalties:
            episode.reward = sum(penalties)
            episode.turn_rewards = []

    async def _grade(self, episodes: list[Episode], per: str) -> None:
        rewards = [reward for reward in self.rewards if reward.settings.per == per]
        verdicts_by_reward = await together(reward.judge(episodes) for reward in rewards)
        for reward, verdicts in zip(rewards, verdicts_by_reward, strict=True):
            for episode, verdict in zip(episodes, verdicts, strict=True):
                if episode.reward is not None:  # an outage while grading has made it None
                    self._add(episode, reward, verdict)

    def _add(self, episode: Episode, reward: Reward, verdict: Verdict) -> None:
        weight = reward.settings.weight
        episode.reward = (episode.reward or 0.0) + weight * verdict.score
        turn_scores = verdict.turn_scores
        if turn_scores is not None and len(turn_scores) != len(episode.turns):
            raise RewardError(
                f'The reward {reward.name} gave {len(turn_scores)} "turn_scores" for the {len(episode.turns)} turns '
                f"of an episode on {episode.origin}."
            )
        for turn, score in enumerate(turn_scores or ()):
            episode.reward_turn(turn, weight * score)
        prefix = ""
        if len(self.rewards) > 1:  # each of several rewards is a part, with its own parts and notes under its name
            prefix = f"{reward.name}/"
            episode.reward_parts[reward.name] = verdict.score
        for name, value in verdict.parts.items():
            episode.reward_parts[prefix + name] = value
        for name, text in verdict.notes.items():
            # The metric `reward/timeouts` looks for this note, whichever reward has left it.
            episode.notes[name if name == "timeout" else prefix + name] = text


def _number_namesakes(rewards: Sequence[Reward]) -> None:
    """Give rewards that share a name the suffixes _1, _2 and so on, so that their parts stay apart."""
    totals = Counter(reward.name for reward in rewards)
    seen = Counter[str]()
    for reward in rewards:
        name = reward.name
        seen[name] += 1
        if totals[name] > 1:
            reward.name = f"{name}_{seen[name]}"
