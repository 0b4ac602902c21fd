"""The gateway: an HTTP server through which an agent on OpenAI's or Anthropic's SDK plays episodes, unchanged."""
