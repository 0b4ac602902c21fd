"""Renders a conversation to text with the chat template, and encodes that text with its images."""

import logging
from collections.abc import Sequence
from typing import Any

from strop.chat import images, reasoning
from strop.chat.calls import Schema, with_parsed_arguments
from strop.chat.codec import TokenCodec
from strop.chat.inline import InlineFormat
from strop.chat.schemas import as_shown
from strop.chat.template import Template
from strop.episodes.episode import Message
from strop.episodes.messages import images_of, normalize_messages, text_part
from strop.errors import InputError

log = logging.getLogger(__name__)


class Renderer:
    """Does for a `Chat` what `apply_chat_template` does, with escaping, images, reasoning and inline tool calls."""

    def __init__(
        self,
        template: Template,
        codec: TokenCodec,
        inline: InlineFormat | None,
        processor: images.ImageProcessor | str,
        strips_reasoning: bool,
    ) -> None:
        """`processor` makes tokens of images, or is the reason why nothing does."""
        self._template = template
        self._codec = codec
        self._inline = inline
        self._processor = processor
        self._strips_reasoning = strips_reasoning
        self._has_warned = False

    def render(self, messages: Sequence[Message], tools: Sequence[Schema]) -> str:
        """Return the text after which the policy writes its next turn."""
        prepared = [self.prepare(message) for message in normalize_messages(messages)]
        tools = self.prepare_tools(tools)
        if not self._inline:
            return self._template.render(prepared, tools)
        folded = self._inline.fold(prepared, tools)
        if messages[-1]["role"] != "tool":
            return self._template.render(folded, [])
        # After an inline result, the policy goes on in the same assistant's message, which must stay open.
        prompt = self._template.render(folded[:-1], [])
        return prompt + reasoning.after_prompt(prompt, folded[-1]["content"])

    def prepare_tools(self, tools: Sequence[Schema]) -> list[Schema]:
        """Return the tools as the template takes them: escaped, and with their definitions written out."""
        prepared: list[Schema] = self._codec.escape(list(map(as_shown, tools)))
        return prepared

    def encode(self, text: str) -> list[int]:
        """Return the ids of rendered text, with the patches of its images."""
        processor = None if isinstance(self._processor, str) else self._processor
        return images.encode_with_images(text, self._codec, processor)

    def prepare(self, message: Message, keep_reasoning: bool = False) -> Message:
        """Return a message as the template takes it.

        Its content is one escaped string, its calls' arguments are dicts, and its reasoning is where the template
        shows it. `keep_reasoning` overrides `chat.reasoning: strip`.
        """
        is_untrusted = message["role"] == "tool"
        placeholder = self._image_placeholder() if images_of(message) else ""
        content = images.flatten(message["content"], self._codec, placeholder, is_untrusted)
        # The other fields are escaped apart, since escaping the content again would destroy its marks.
        prepared = dict(self._codec.escape(with_parsed_arguments(message | {"content": ""}), is_untrusted))
        prepared["content"] = content + prepared["content"]  # the latter is the text of any malformed calls
        thought = prepared.pop("reasoning_content", None)
        if thought is None or (self._strips_reasoning and not keep_reasoning):
            return prepared
        if self._template.shows_reasoning and not self._inline:
            return prepared | {"reasoning_content": thought}
        return prepared | {"content": reasoning.with_think_tags(thought, prepared["content"])}

    def image_or_note(self, image: dict[str, Any]) -> dict[str, Any]:
        """Return a tool's image part, or a note in its place if the model cannot take it. That must not stop a run."""
        try:
            self.encode(images.flatten([image], self._codec, self._image_placeholder(), untrusted=True))
        except InputError as error:
            if not self._has_warned:
                log.warning("A tool's image was left out, as later ones may be: %s.", str(error).rstrip("."))
            self._has_warned = True
            return text_part("[image left out]")
        return image

    def _image_placeholder(self) -> str:
        if isinstance(self._processor, str):
            raise InputError(f"there is an image, but {self._processor}")
        if not self._template.image_placeholder:
            raise InputError("there is an image, but the chat template has no place for one")
        return self._template.image_placeholder
