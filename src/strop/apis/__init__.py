"""The HTTP APIs that agents speak: OpenAI's Chat Completions and Responses, and Anthropic's Messages."""
