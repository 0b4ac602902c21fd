"""Builds and reads the search index of a corpus.

An index is a folder named by a hash of its corpus, its method and its format, so none is ever stale or overwritten.
"""

import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import pyarrow as pa

from strop.data.sources import SourceSettings, rows
from strop.data.values import optional, plain_row, required
from strop.durable import atomically, writing
from strop.errors import InputError

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_SCHEMA = pa.schema({"passage": pa.large_string()})
_BATCH = 4096

Passage = dict[str, Any]
"""A corpus row. As in Search-R1, its `contents` is a title in quotes, a newline and the text."""


def build(corpus: SourceSettings, embedding: str | None, home: Path) -> Path:
    """Return the index's folder in `home`, and build it if there is none yet. Without `embedding` it is BM25."""
    about = {"format_version": FORMAT_VERSION, "corpus": _fingerprint(corpus), "embedding": embedding}
    folder = home / hashlib.sha256(json.dumps(about).encode()).hexdigest()[:16]
    if folder.exists():
        return folder
    with writing(home), filelock.FileLock(f"{folder}.lock"):
        if not folder.exists():  # another process may have made it meanwhile
            log.info("Indexing the corpus into %s", folder)
            with atomically(folder) as partial:
                partial.mkdir()
                _store(corpus, partial)
                _index(partial, embedding)
                (partial / "index.json").write_text(json.dumps(about))
    return folder


def _fingerprint(corpus: SourceSettings) -> str:
    path = Path(str(corpus.use))
    if corpus.kind == "file" and path.is_file():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    digest = hashlib.sha256()
    for passage in _passages(corpus):
        digest.update(passage.encode())
    return digest.hexdigest()


def _passages(corpus: SourceSettings) -> Iterator[str]:
    """Yield each row of the corpus as a `Passage` in JSON."""
    for number, (origin, value) in enumerate(rows(corpus, "train")):
        try:
            yield json.dumps({"id": str(number)} | _passage(plain_row(value)))
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None


def _passage(row: dict[str, Any]) -> Passage:
    field = "contents" if "contents" in row else "text"
    if field not in row:
        raise InputError(f"a passage needs `text` or `contents`. It has {', '.join(row) or 'no field'}.")
    text = required(row, field, "fields")
    if not isinstance(text, str):
        raise InputError(f"the field {field!r} must be text")
    if field == "contents":
        return row
    title = " ".join(str(optional(row, "title", "fields") or "").split())
    return {name: row[name] for name in row if name not in ("title", "text")} | {"contents": f'"{title}"\n{text}'}


def _store(corpus: SourceSettings, folder: Path) -> None:
    passages = _passages(corpus)
    with pa.ipc.new_file(str(folder / "passages.arrow"), _SCHEMA) as file:
        while batch := list(itertools.islice(passages, _BATCH)):
            file.write_batch(pa.record_batch([batch], _SCHEMA))


def _stored(folder: Path) -> Any:
    return pa.ipc.open_file(pa.memory_map(str(folder / "passages.arrow"))).read_all()["passage"]


def _index(folder: Path, embedding: str | None) -> None:
    passages = _stored(folder)
    if not len(passages):
        raise InputError("search: the corpus has no passages")
    texts = (json.loads(passage.as_py())["contents"] for passage in passages)
    if embedding:
        from strop.services.retrieval import dense

        dense.build(texts, len(passages), folder, embedding)
    else:
        from strop.services.retrieval import bm25

        bm25.build(texts, folder)


class Index:
    """A stored search index, opened for queries. Its files are mapped into memory, not read whole."""

    def __init__(self, folder: Path) -> None:
        self._score: Callable[[str], Any]
        try:
            self._passages = _stored(folder)
            embedding = json.loads((folder / "index.json").read_text())["embedding"]
            if embedding:
                from strop.services.retrieval import dense

                self._score = dense.Scorer(folder, embedding)
            else:
                from strop.services.retrieval import bm25

                self._score = bm25.Scorer(folder)
        except InputError:
            raise
        except (OSError, ValueError, KeyError, EOFError, pa.ArrowException) as error:
            raise InputError(f"The index {folder} is damaged ({error}). Delete it, and it is made again.") from None

    def hits(self, query: str, top_k: int) -> list[tuple[Passage, float]]:
        """Return the best passages with their scores: the highest first, and ties in the corpus's order."""
        scores = self._score(query)
        threshold = np.partition(scores, -top_k)[-top_k] if top_k < len(scores) else -np.inf
        candidates = np.flatnonzero((scores >= threshold) & np.isfinite(scores))
        best = candidates[np.argsort(-scores[candidates], kind="stable")[:top_k]]
        return [(json.loads(self._passages[int(number)].as_py()), float(scores[number])) for number in best]
