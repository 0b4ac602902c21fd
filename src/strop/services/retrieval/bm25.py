"""Keyword search with BM25. English stop words are dropped, and words are not stemmed."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import bm25s
import numpy as np
from bm25s.stopwords import STOPWORDS_EN

# Chinese and Japanese have no spaces, so there each character is a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")
_STOPWORDS = frozenset(STOPWORDS_EN)


def _words(text: str) -> list[str]:
    return [word for word in _WORD.findall(text.casefold()) if word not in _STOPWORDS]


def build(texts: Iterable[str], folder: Path) -> None:
    """Index the texts in memory, and write the index to the folder."""
    vocabulary = {"": 0}
    passages = []
    for text in texts:
        word_ids = [vocabulary.setdefault(word, len(vocabulary)) for word in _words(text)]
        passages.append(word_ids or [vocabulary[""]])
    index = bm25s.BM25()
    index.index((passages, vocabulary), show_progress=False)
    index.save(folder, show_progress=False)


class Scorer:
    """Scores every passage of a stored BM25 index against a query."""

    def __init__(self, folder: Path) -> None:
        self._index = bm25s.BM25.load(folder, mmap=True, show_progress=False)

    def __call__(self, query: str) -> Any:
        """Return each passage's score, which is minus infinity if it shares no word with the query."""
        scores = self._index.get_scores_from_ids(self._index.get_tokens_ids(_words(query)))
        return np.where(scores > 0, scores, -np.inf)
