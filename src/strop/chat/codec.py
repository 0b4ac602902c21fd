"""Text to ids and back. Text that merely spells a control token, such as a tool's output, stays ordinary text."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from strop.episodes.images import without_patches
from strop.errors import InputError

# A noncharacter. Inside a control token's spelling it prevents the match, and the normalizer then removes it.
_MARK = "\ufdd0"
EDGE = "\ufdd1"
"""Another, which is put around an image's URL."""


class Codec:
    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError("model: its tokenizer has no tokenizer.json, which strop needs")
        self._stock = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._stock.no_truncation()
        self._stock.no_padding()
        added = self._stock.get_added_tokens_decoder()
        self.control_ids: dict[str, int] = {each.content: id for id, each in added.items() if each.content.strip()}
        vocabulary = self._stock.get_vocab()
        self.vocabulary: int = max(vocabulary.values()) + 1
        self.longest_token: int = max(map(len, vocabulary))
        self._control = _any_of(self.control_ids)
        self.special_tokens = special_tokens(self._stock)
        self._special = _any_of(self.special_tokens)

    def escape(self, value: Any, untrusted: bool = False) -> Any:
        """Disarms special tokens in all strings. If `untrusted`, also other added ones, such as `<tool_call>`."""
        if isinstance(value, str):
            pattern = self._control if untrusted else self._special
            return pattern.sub(
                lambda found: found[0][0] + _MARK + found[0][1:], re.sub(f"[{_MARK}{EDGE}]", "\ufffd", value)
            )
        if isinstance(value, dict):
            return {self.escape(key, untrusted): self.escape(each, untrusted) for key, each in value.items()}
        return [self.escape(each, untrusted) for each in value] if isinstance(value, list) else value

    def encode(self, text: str) -> list[int]:
        tokenizer = self._escaping if _MARK in text else self._stock
        ids: list[int] = tokenizer.encode(text, add_special_tokens=False).ids
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._stock.decode(
            without_patches(ids)[0] if min(ids, default=0) < 0 else ids, skip_special_tokens=False
        )
        return text

    @cached_property
    def _escaping(self) -> Any:
        spec = json.loads(self._stock.to_str())
        remove = {"type": "Replace", "pattern": {"String": _MARK}, "content": ""}
        spec["normalizer"] = {"type": "Sequence", "normalizers": [remove, *filter(None, [spec["normalizer"]])]}
        for token in spec["added_tokens"]:
            token["normalized"] = False  # or it would be matched once the mark is gone
        return Tokenizer.from_str(json.dumps(spec))


def special_tokens(tokenizer: Any) -> list[str]:
    return [each.content for each in tokenizer.get_added_tokens_decoder().values() if each.special]


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(token) for token in tokens if len(token) > 1) or "(?!)")
