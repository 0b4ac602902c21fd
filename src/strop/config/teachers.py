"""Distillation's teachers: where their weights are, whether they fit the student, and which a row gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from strop.algorithms.settings import TeacherSettings
from strop.errors import InputError, did_you_mean
from strop.models.loading import files
from strop.runs.checkpoints import weights_of


@dataclass(frozen=True)
class Teachers:
    """A run's teachers, which may be none."""

    paths: Mapping[str | None, str] = field(default_factory=dict)
    """Each one's weights, by its name. A single teacher need have no name."""
    row_field: str | None = None
    """The field in which a row names its teacher."""

    def path_for(self, row: dict[str, Any]) -> str:
        """Return the weights of this row's teacher."""
        if None in self.paths:
            return self.paths[None]
        if self.row_field not in row:
            raise InputError(f"the row has no field {self.row_field!r} to name its teacher (`data.teacher_field`)")
        name = str(row[self.row_field])
        if name not in self.paths:
            raise InputError(f"there is no teacher {name!r}. {did_you_mean(name, map(str, self.paths))}")
        return self.paths[name]


def find_teachers(
    settings: Sequence[TeacherSettings], row_field: str, tokenizer: Any, context_tokens: int, commits: Mapping[str, str]
) -> Teachers:
    """Return the teachers, once each is known to share the student's `tokenizer` and to take its whole context.

    `commits` pins those on the hub that the run has used before.
    """
    paths = {}
    for teacher in settings:
        weights = weights_of(teacher.path)
        try:
            path = paths[teacher.name] = files.pinned(weights, commits.get(weights))
            vocabulary, config = files.load_tokenizer(path).get_vocab(), files.load_config(path)
        except InputError as error:
            raise InputError(f"algorithm.teacher: {str(error).removeprefix('model: ')}") from None
        differing = vocabulary.items() ^ tokenizer.get_vocab().items()
        if differing:
            raise InputError(
                f"algorithm.teacher: {path} has another vocabulary than the student, so it cannot score the "
                f"student's tokens. They differ on {len(dict(differing)):,}, such as {min(differing)[0]!r}."
            )
        limit = files.longest_context(config)
        if limit and limit < context_tokens:
            raise InputError(
                f"algorithm.teacher: {path} takes at most {limit:,} tokens. Lower `rollout.max_context_tokens`."
            )
    return Teachers(paths, row_field)
