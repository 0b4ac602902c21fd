"""Converts between messages and tokens: chat templates, reasoning, and tool-call formats. Start with `chat.py`."""
