"""What transformers would leave out of a prompt without a word is refused, or put in a way that it takes."""

from typing import Any

from transformers.cli.serving.utils import BaseHandler, Modality

from .fields import TemplateFields
from .protocol import unsupported

_TEXT = ("text", "input_text", "output_text")
_VISUAL = (*_TEXT, "image_url", "input_image", "video_url")
_PARTS = {Modality.LLM: _TEXT, Modality.VLM: _VISUAL, Modality.MULTIMODAL: (*_VISUAL, "input_audio", "audio_url")}


def checked_tools(fields: TemplateFields, processor: Any) -> list[dict[str, Any]] | None:
    if not fields.tools or fields.tool_choice == "none":
        return None
    if any(tool.get("type", "function") != "function" for tool in fields.tools):
        raise unsupported("tools", "only functions are supported")
    if not _template_mentions(processor, "tools"):
        raise unsupported("tools", "the model's chat template has no place for them")
    if not fields.parallel_tool_calls:
        raise unsupported("parallel_tool_calls", "the model decides how many tools it calls")
    return BaseHandler._normalize_tools(fields.tools)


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
