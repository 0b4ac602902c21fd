"""Dense retrieval: exact cosine similarity between a sentence-transformers model's embeddings."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from strop.errors import InputError, shorten
from strop.plugins import install_command

_FILE = "embeddings.npy"
_CHUNK = 4096


def _load(name: str, device: str | None) -> Any:
    try:
        import transformers
        from sentence_transformers import SentenceTransformer
    except ImportError as error:
        raise InputError(f"search: `embedding` needs the extra `dense`: {install_command('dense')} ({error})") from None
    transformers.utils.logging.disable_progress_bar()
    try:
        model = SentenceTransformer(name, device=device)
    except (OSError, ValueError) as error:
        raise InputError(f"search: the embedding model {name} does not load: {shorten(str(error), 400)}") from None
    if re.search(r"\be5-(small|base|large)(-v2)?$", name):
        # E5 models were trained with these prefixes, but do not declare them.
        model.prompts |= {"query": "query: ", "document": "passage: "}
    return model


def build(texts: Iterator[str], count: int, folder: Path, name: str) -> None:
    """Embed `count` texts with the model `name`, and write the embeddings to the folder."""
    model = _load(name, None)
    stored = None
    for start in range(0, count, _CHUNK):
        chunk = list(itertools.islice(texts, _CHUNK))
        vectors = model.encode_document(chunk, normalize_embeddings=True, show_progress_bar=False)
        if stored is None:
            stored = np.lib.format.open_memmap(folder / _FILE, "w+", np.float32, (count, vectors.shape[1]))
        stored[start : start + _CHUNK] = vectors


class Scorer:
    """Scores every stored embedding against a query's, on the CPU."""

    def __init__(self, folder: Path, name: str) -> None:
        self._model = _load(name, "cpu")
        self._vectors = np.load(folder / _FILE, mmap_mode="r")

    def __call__(self, query: str) -> Any:
        return self._vectors @ self._model.encode_query(query, normalize_embeddings=True, show_progress_bar=False)
