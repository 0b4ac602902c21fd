"""The recipe's teachers: where their weights are, whether they fit the student, and which one a row gets."""

from typing import Any

from strop.errors import InputError, did_you_mean
from strop.models import files
from strop.runs.checkpoints import weights_of
from strop.training.recipe import Recipe


class Teachers:
    def __init__(self, recipe: Recipe, tokenizer: Any, context_tokens: int) -> None:
        self._field = recipe.data.teacher_field
        self.paths = {teacher.name: weights_of(teacher.path) for teacher in recipe.algorithm.teacher}
        for path in self.paths.values():
            try:
                vocabulary, config = files.load_tokenizer(path).get_vocab(), files.load_config(path)
            except InputError as error:
                raise InputError(f"algorithm.teacher: {str(error).removeprefix('model: ')}") from None
            if differing := vocabulary.items() ^ tokenizer.get_vocab().items():
                raise InputError(
                    f"algorithm.teacher: {path} has another vocabulary than the student, so it cannot score the "
                    f"student's tokens. They differ on {len(dict(differing)):,}, such as {min(differing)[0]!r}."
                )
            if (most := files.longest_context(config)) and most < context_tokens:
                raise InputError(
                    f"algorithm.teacher: {path} takes at most {most:,} tokens. Lower `rollout.max_context_tokens`."
                )

    def path_for(self, row: dict[str, Any]) -> str:
        if None in self.paths:
            return self.paths[None]
        if self._field not in row:
            raise InputError(f"the row has no field {self._field!r} to name its teacher (`data.teacher_field`)")
        if (name := str(row[self._field])) not in self.paths:
            raise InputError(f"there is no teacher {name!r}. {did_you_mean(name, map(str, self.paths))}")
        return self.paths[name]
