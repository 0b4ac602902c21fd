"""Real chat templates on a tokenizer of bytes, which has each template's own control tokens."""

import functools

from strop.chat.chat import Chat
from strop.chat.settings import ChatSettings
from support import families, tiny


@functools.cache
def chat_on(template, tool_format="auto", **template_args):
    tokenizer = families.tokenizer_for(tiny.template(template))
    return Chat(tokenizer, ChatSettings(template_args=template_args), tool_format)
