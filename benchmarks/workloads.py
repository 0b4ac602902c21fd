"""The workloads that every contender runs: whole GRPO steps with random rewards and a fixed number of new tokens."""

import random
from dataclasses import dataclass

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEARNING_RATE = 1e-6


@dataclass(frozen=True)
class Workload:
    tasks: int
    samples_per_task: int
    prompt_tokens: int
    new_tokens: int

    def prompts(self, steps: int) -> list[list[dict[str, str]]]:
        """Conversations of random words that the chat template renders to exactly `prompt_tokens` tokens."""
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        words = sorted(f" {token[1:]}" for token in tokenizer.get_vocab() if _is_word(token))
        words = [word for word in words if len(tokenizer.encode(word)) == 1]
        rng = random.Random(0)

        def conversation(count: int) -> list[dict[str, str]]:
            # An own system message, because the template's default one would be shared by all tasks.
            text = "".join(rng.choices(words, k=count))
            return [{"role": "system", "content": "Q" + text}, {"role": "user", "content": "Go on."}]

        def length(messages: list[dict[str, str]]) -> int:
            return len(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))

        room = self.prompt_tokens - length(conversation(0))
        prompts = [conversation(room) for _ in range(self.tasks * steps)]
        assert {length(prompt) for prompt in prompts} == {self.prompt_tokens}
        return prompts


def _is_word(token: str) -> bool:
    return token.startswith("Ġ") and token[1:].isascii() and token[1:].isalpha()


WORKLOADS = {"grouped": Workload(tasks=4, samples_per_task=8, prompt_tokens=256, new_tokens=64)}
