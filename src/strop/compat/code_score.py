"""verl's rule for programming problems: the share of the first ten tests that pass, here by our `code_tests`."""

import json
import statistics
from dataclasses import replace
from typing import Any

from strop.episodes.episode import Episode
from strop.errors import InputError
from strop.rewards.built_in.code_tests import CodeTests, TestsSettings
from strop.rewards.reward import Context
from strop.rewards.verdict import Verdict

SOURCES = ("codecontests", "apps", "codeforces", "taco")
_MOST_TESTS = 10


class CodeScore:
    def __init__(self, context: Context) -> None:
        self._tests = CodeTests(TestsSettings(use="code_tests"), context)

    def check(self, ground_truth: Any) -> None:
        for row in _one_by_one(ground_truth):
            self._tests.check_row(row)

    async def verdict(self, episode: Episode, ground_truth: Any) -> Verdict:
        scores = []
        for row in _one_by_one(ground_truth):
            [verdict] = await self._tests.judge([tried := replace(episode, task=row, notes={})])
            if cause := tried.notes.get("outage"):
                episode.mark_outage(cause)
            scores.append(verdict.score)
        return Verdict(statistics.fmean(scores))


def _one_by_one(ground_truth: Any) -> list[dict[str, Any]]:
    try:
        tests = json.loads(ground_truth) if isinstance(ground_truth, str) else ground_truth
        pairs = zip(tests.get("inputs", ()), tests.get("outputs", ()), strict=True)
        cases = tests.get("assert_case") or [
            tests | {"inputs": [given], "outputs": [wanted]} for given, wanted in pairs
        ]
    except (ValueError, AttributeError, TypeError):
        cases = []
    if not cases:
        raise InputError("its ground_truth must be JSON with as many `inputs` as `outputs`, or with `assert_case`")
    return [{"tests": each} for each in cases[:_MOST_TESTS]]
