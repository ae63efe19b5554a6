"""The tokens of a question, and of the document that it is about."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError

from ..texts.reading import MAX_CHARACTERS, checked_text, open_text

_CHARACTERS_PER_TOKEN = 16  # Far more than any prose has.

Messages = Sequence[dict[str, str]]


class Prompt(NamedTuple):
    tokens: list[int]
    document_length: int  # How many of them come before the question, the start of the chat template included.
    message: str  # The document and the question.


def read_document(path: Path) -> str:
    with open_text(path) as file:
        if text := checked_text(file.read(MAX_CHARACTERS + 1), path):
            return text
    raise ValueError(f"{path} is empty.")


def build_prompt(
    tokenizer: Any, question: str, document: str | None, positions: int | None, earlier: Messages = ()
) -> Prompt:
    """Refuses one that leaves a model with this many positions no room to answer."""
    try:
        question.encode()
    except UnicodeEncodeError as error:  # Python keeps an argument's undecodable bytes as halves of characters.
        raise ValueError(f"The prompt is not UTF-8 text, at character {error.start + 1}.") from error
    if document is None:
        tokens = _encode(tokenizer, question, earlier)
        if positions is not None and len(tokens) >= positions:
            raise ValueError(f"The prompt has {len(tokens)} tokens, and the model takes {positions}.")
        return Prompt(tokens, 0, question)
    # Tokenizing a huge document takes minutes, and its beginning is enough to refuse it.
    beginning = document[: positions and positions * _CHARACTERS_PER_TOKEN]
    alone = _encode(tokenizer, beginning, earlier)
    if beginning != document:
        _check_fits(len(alone), positions, "The document has more than")
        alone = _encode(tokenizer, document, earlier)
    tokens = _encode(tokenizer, message := f"{document}\n\n{question.strip()}", earlier)
    _check_fits(len(tokens), positions, "With the question, the document has")
    return Prompt(tokens, min(common_length(alone, tokens), len(tokens) - 1), message)


def common_length(one: list[int], other: list[int]) -> int:
    differences = (index for index, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return next(differences, min(len(one), len(other)))


def _check_fits(tokens: int, positions: int | None, subject: str) -> None:
    if positions is not None and tokens >= positions:
        raise ValueError(f"{subject} {tokens:,} tokens, and the model takes {positions:,} with its answer.")


def _encode(tokenizer: Any, text: str, earlier: Messages) -> list[int]:
    if not tokenizer.chat_template:
        return tokenizer(text, verbose=False)["input_ids"]
    messages = [*earlier, {"role": "user", "content": text}]
    quiet = {"verbose": False}  # The length is checked here.
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenizer_kwargs=quiet)["input_ids"]
    except (TemplateError, TypeError) as error:
        raise ValueError(f"The model's chat template refuses the prompt: {error}") from error
