"""The workloads that every contender runs: whole GRPO steps with random rewards and a fixed number of new tokens."""

import random
from dataclasses import dataclass

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 1e-6

Span = tuple[float, float]
"""A start and an end, as `time.time` gives them."""


@dataclass(frozen=True)
class Workload:
    tasks: int
    samples_per_task: int
    prompt_tokens: int
    new_tokens: int
    common_tokens: int = 0
    """How much of the prompt all tasks share."""
    model: str = SMOL
    device: str = "cpu"

    def prompts(self, steps: int) -> list[list[dict[str, str]]]:
        """Conversations of random words that the chat template renders to exactly `prompt_tokens` tokens."""
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(self.model)
        words = sorted(f" {token[1:]}" for token in tokenizer.get_vocab() if _is_word(token))
        words = [word for word, ids in zip(words, tokenizer(words).input_ids, strict=True) if len(ids) == 1]
        rng = random.Random(0)

        def conversation(text: str) -> list[dict[str, str]]:
            # An own system message, because the template's default one would be shared by all tasks.
            return [{"role": "system", "content": "Q" + text}, {"role": "user", "content": "Go on."}]

        def length(messages: list[dict[str, str]]) -> int:
            return len(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))

        shared = max(self.common_tokens - len(tokenizer.encode("<|im_start|>system\nQ")), 0)
        common, own = "".join(rng.choices(words, k=shared)), self.prompt_tokens - length(conversation("")) - shared
        prompts = [conversation(common + "".join(rng.choices(words, k=own))) for _ in range(self.tasks * steps)]
        assert {length(prompt) for prompt in prompts} == {self.prompt_tokens}
        return prompts


def _is_word(token: str) -> bool:
    return token.startswith("Ġ") and token[1:].isascii() and token[1:].isalpha()


WORKLOADS = {
    "grouped": Workload(tasks=4, samples_per_task=8, prompt_tokens=256, new_tokens=64),
    "long-prompt": Workload(tasks=4, samples_per_task=8, prompt_tokens=544, new_tokens=32, common_tokens=512),
    "long-answer": Workload(tasks=4, samples_per_task=8, prompt_tokens=32, new_tokens=256),
}
