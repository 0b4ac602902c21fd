"""The built-in rewards and search on public data sets. With `pytest -s`, these print their figures."""

import json
import os
import re
from pathlib import Path

import pytest
from support.scripted import graded, toolbox_for, use

from strop import Episode
from strop.data.sources import read
from strop.recipes import humaneval, spider
from strop.rewards.built_in.answers import accepted_answers
from strop.rewards.built_in.maths.styles import restyled

DATA = Path(os.environ.get("PUBLIC_DATA") or Path(__file__).parents[3] / "shared/data")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not DATA.is_dir(), reason="set PUBLIC_DATA to the data sets' folder"),
]


def share(what, passes):
    print(f"\n{what}: {int(sum(passes))} of {len(passes)}")
    return sum(passes) / len(passes)


def passes(reward, rows, replies):
    return [
        each.reward
        for each in graded(reward, [Episode(row, reply=reply) for row, reply in zip(rows, replies, strict=True)])
    ]


def moved(rows, key):
    """For each row, the next that has another answer."""
    return [next(other for other in rows[n:] + rows[:n] if key(other) != key(row)) for n, row in enumerate(rows)]


@pytest.mark.parametrize(
    ("file", "solution"),
    [("gsm8k/test.jsonl", "answer"), ("gsm8k/train.jsonl", "answer"), ("math500/test500.jsonl", "solution")],
)
def test_worked_solutions_pass_math_on_their_own_rows_only(file, solution):
    rows = list(read(str(DATA / file)))
    assert share(f"{file}, own rows", passes("math", rows, [row[solution] for row in rows])) >= 0.99
    others = moved(rows, lambda row: row["answer"].rpartition("####")[2])
    assert share(f"{file}, other rows", passes("math", others, [row[solution] for row in rows])) <= 0.01


def with_a_digit_changed(answer):
    """Return the answer with its first digit raised by one, and with its last."""
    digits = list(re.finditer(r"\d", answer))
    ends = digits[:1] + digits[-1:]
    return {f"{answer[: digit.start()]}{(int(digit[0]) + 1) % 10}{answer[digit.end() :]}" for digit in ends}


@pytest.mark.parametrize(
    ("file", "field"),
    [("math500/test500.jsonl", "answer"), ("minerva/test.jsonl", "solution"), ("aime24/test.jsonl", "answer")],
)
def test_restyled_gold_answers_pass_math_and_changed_ones_fail(file, field):
    golds = [accepted_answers(row[field])[0] for row in read(str(DATA / file))]

    def passing(what, rewrite, wanted):
        pairs = [(gold, answer) for gold in golds for answer in rewrite(gold)]
        scores = passes("math", [{"answer": gold} for gold, _ in pairs], [f"\\boxed{{{text}}}" for _, text in pairs])
        for (gold, answer), score in zip(pairs, scores, strict=True):
            if score != wanted:
                print(f"{gold}  |  {answer}")
        return share(f"{file}, {what}", scores)

    assert passing("restyled", restyled, 1) >= 0.99
    assert passing("in braces", lambda gold: [f"{{{gold}}}"], 1) >= 0.99
    assert passing("changed", with_a_digit_changed, 0) < 0.01


def test_humanevals_solutions_pass_and_its_stubs_fail(bubblewrap):
    file = str(DATA / "humaneval/HumanEval.jsonl.gz")
    rows = list(humaneval.functions(file))
    assert len(rows) == 164
    assert (
        share("HumanEval, solutions", passes("code_tests", rows, [f"```python\n{row['answer']}```" for row in rows]))
        == 1
    )
    assert share("HumanEval, prompts", passes("code_tests", rows, [row["prompt"] for row in rows])) == 0


def test_spider_dks_gold_queries_match():
    rows = list(spider.questions(str(DATA / "spider-dk/Spider-DK.json")))
    # As a subquery, so that it is the rows that match and not the text.
    episodes = [Episode(row, reply=f"SELECT * FROM ({row['answer'].rstrip('; ')})") for row in rows]
    with_rows = [each for each in graded("sql_match", episodes) if not each.reward_parts["gold_is_empty"]]
    assert share(f"Spider-DK, of {len(rows)} those with rows", [each.reward for each in with_rows]) == 1
    assert (
        share("Spider-DK, a query that finds nothing", passes("sql_match", rows, ["SELECT 1 WHERE 0"] * len(rows))) == 0
    )


@pytest.mark.parametrize("embedding", [None, "intfloat/e5-small-v2"])
def test_search_finds_xquads_passage_in_its_top_three(embedding):
    articles = json.loads((DATA / "xquad-en/xquad.en.json").read_text())["data"]
    passages = [
        each | {"title": article["title"].replace("_", " ")} for article in articles for each in article["paragraphs"]
    ]
    corpus = {"use": lambda: passages, "fields": {"title": "title", "text": "context"}}
    asked = [(each["question"], passage["context"].strip()) for passage in passages for each in passage["qas"]]
    toolbox = toolbox_for({"use": "search", "corpus": corpus, "embedding": embedding, "max_output_chars": 99_999})
    _, seen = use(toolbox, *(("search", {"query": question}) for question, _ in asked))
    found = [passage in text for (_, passage), (_, text) in zip(asked, seen, strict=True)]
    assert share(f"XQuAD, top 3 by {embedding or 'BM25'}", found) >= 0.9
