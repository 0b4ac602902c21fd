"""The server's side of the HTTP APIs that agents speak: OpenAI's Chat Completions and Responses, Anthropic's Messages.

The gateway and `strop serve` share it. Each API's module translates to and from the neutral types of `exchange.py`.
"""
