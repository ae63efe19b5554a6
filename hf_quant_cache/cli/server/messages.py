"""What transformers would leave out of a prompt without a word is refused, or put in a way that it takes."""

from inspect import signature
from typing import Any

from transformers.cli.serving.utils import BaseHandler, Modality
from transformers.processing_utils import TextKwargs

from .fields import TemplateFields
from .protocol import unsupported

_TEXT = ("text", "input_text", "output_text")
_VISUAL = (*_TEXT, "image_url", "input_image", "video_url")
_TOKENIZER_OPTIONS = TextKwargs.__annotations__.keys()  # A processor takes them too.
_PARTS = {Modality.LLM: _TEXT, Modality.VLM: _VISUAL, Modality.MULTIMODAL: (*_VISUAL, "input_audio", "audio_url")}


def checked_tools(fields: TemplateFields, processor: Any) -> list[dict[str, Any]] | None:
    if not fields.tools or fields.tool_choice == "none":
        return None
    if any(tool.get("type", "function") != "function" for tool in fields.tools):
        raise unsupported("tools", "only functions are supported")
    if not _template_mentions(processor, "tools"):
        raise unsupported("tools", "the model's chat template has no place for them")
    tools = BaseHandler._normalize_tools(fields.tools) or []
    if not all(isinstance(tool["function"], dict) and "name" in tool["function"] for tool in tools):
        raise unsupported("tools", "each function needs a name", "invalid_value")
    if any(tool["function"].get("strict") for tool in tools):
        raise unsupported("tools", "nothing holds the model to a schema, so `strict` must be false")
    return tools


def checked_variables(fields: TemplateFields, processor: Any) -> dict[str, Any]:
    """They share a call with options that would cut the prompt, or run a template of the client's own."""
    options = {*signature(processor.apply_chat_template).parameters, *_TOKENIZER_OPTIONS} - {"documents"}
    if taken := fields.chat_template_kwargs.keys() & options:
        raise unsupported("chat_template_kwargs", f"`{min(taken)}` is not a variable of the template")
    return fields.chat_template_kwargs


def checked_messages(messages: list[dict[str, Any]], param: str, engine: Any) -> list[dict[str, Any]]:
    for message in messages:
        for part in message["content"] if isinstance(message.get("content"), list) else ():
            if part["type"] not in _PARTS[engine.modality]:
                raise unsupported(param, f"this model takes no content of type {part['type']!r:.100}")
    for message in BaseHandler.get_processor_inputs_from_messages(messages, engine.modality):
        for part in message["content"] if isinstance(message["content"], list) else ():
            if not part.get("url", "data:").startswith(("data:", "http://", "https://")):  # Not the server's files.
                raise unsupported(param, "images, videos and audio must come as a data, http or https URL")
    if _template_mentions(engine.processor, "developer"):
        return messages
    return [message | {"role": "system"} if message["role"] == "developer" else message for message in messages]


def _template_mentions(processor: Any, word: str) -> bool:
    return word in str(processor.chat_template)
