"""The schemas of data sets: from a record to its turns and the references to its images."""

import json
import re
from itertools import pairwise
from typing import Any, NamedTuple

_EXPECTED = (
    "'conversations' (LLaVA, ShareGPT), 'messages', 'prompt' and 'completion', 'text' or 'input_ids', "
    "with any images in 'image' or 'images'"
)
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "bard", "bing", "model", "function_call", "tool_call"), "assistant"
    ),
    **dict.fromkeys(("system", "developer"), "system"),
    # Not every chat template takes a tool's turn, and its tokens cost what a user's do.
    **dict.fromkeys(("tool", "observation", "function", "tool_response"), "user"),
}
_IMAGE_KEYS, _OTHER_MEDIA = (
    tuple(f"{name}{ending}" for name in names for ending in ("s", "", "_path", "_paths", "_file", "_files", "_url"))
    for names in (("image", "img"), ("video", "audio", "input_audio"))
)
_IMAGE_TAG = re.compile(r"<img>([^<>\n]+\.(?:jpe?g|png|webp|bmp|gif|tiff?))</img>\n?", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"<image>\n?|\n<image>$")


class UnusableRecord(ValueError):
    """`kind` is what such records are counted as."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(detail)
        self.kind = kind


def _malformed(detail: str) -> UnusableRecord:
    return UnusableRecord("malformed record", detail)


class Turn(NamedTuple):
    role: str
    text: str


class Chat(NamedTuple):
    turns: list[Turn]
    """The role "text" is for a plain document, which takes no chat template."""
    images: list[Any]


class Tokenized(NamedTuple):
    """A record that holds token ids, and perhaps several documents and padding."""

    lengths: tuple[int, ...]
    labels: int
    width: int


def parse(record: Any) -> Chat | Tokenized:
    if isinstance(record, ValueError):
        raise _malformed(f"it is not JSON: {record}")
    if not isinstance(record, dict):
        raise _malformed(f"expected an object, got {_shown(record)}")
    record = _without_nulls(record)
    images = _images_in(record)
    if "chosen" in record and "rejected" in record:
        raise UnusableRecord("preference pair", "it has 'chosen' and 'rejected', and only fine-tuning is estimated")
    if "input_ids" in record and not images and "pixel_values" not in record:
        return _tokenized(record)
    if (key := next((key for key in ("conversations", "messages", "conversation") if key in record), None)) is not None:
        messages = _messages(key, record[key])
    elif "prompt" in record and "completion" in record:
        messages = []
        for key, role in (("prompt", "user"), ("completion", "assistant")):
            value = record[key]
            messages += [{"role": role, "content": value}] if isinstance(value, str) else _messages(key, value)
    elif isinstance(record.get("text"), str):
        return Chat([Turn("text", _PLACEHOLDER.sub("", record["text"]) if images else record["text"])], images)
    elif "input_ids" in record:
        raise UnusableRecord("unknown schema", "it has 'input_ids' and images; give the records before the processor")
    else:
        raise UnusableRecord("unknown schema", f"expected {_EXPECTED}; found the keys {_shown(list(record), 120)}")

    preamble = [_as_text(record[key]) for key in ("system", "tools") if record.get(key)]
    turns, inline, places = [Turn("system", "\n".join(preamble))] if preamble else [], [], 0
    for message in messages:
        role, text, parts = _turn(message)
        if role == "user" and not images:  # Qwen-VL's first format has the paths in the text.
            parts, text = parts + _IMAGE_TAG.findall(text), _IMAGE_TAG.sub("", text)
        inline += [part for part in parts if part is not None]
        text, count = _PLACEHOLDER.subn("", text) if role == "user" else (text, 0)
        places += count + parts.count(None)
        turns.append(Turn(role, text))
    images = images or inline
    if places > len(images):
        raise _malformed(f"its text has places for {places} images, but it names {len(images)}")
    return Chat(turns, images)


def _images_in(fields: dict[str, Any]) -> list[Any]:
    """Return the images that a record, a turn or a part names. Other media are refused."""
    if key := next((key for key in _OTHER_MEDIA if fields.get(key)), None):
        raise _other_media(key)
    given: Any = next((fields[key] for key in _IMAGE_KEYS if fields.get(key)), [])
    return list(given) if isinstance(given, list) else [given]


def _other_media(key: str) -> UnusableRecord:
    return UnusableRecord("video or audio", f"it has {key!r}, and only images and text are estimated")


def _messages(key: str, value: Any) -> list[Any]:
    if isinstance(value, str):  # Tables often keep nested values as JSON.
        try:
            value = json.loads(value)
        except ValueError:
            raise _malformed(f"{key!r} must be a list of turns, got {_shown(value)}") from None
    if not isinstance(value, list) or not value:
        raise _malformed(f"{key!r} must be a list of turns, got {_shown(value)}")
    return value


def _turn(message: Any) -> tuple[str, str, list[Any]]:
    """Return the role, the text, and each image part's reference, or None for one that only marks a place."""
    message = _without_nulls(message) if isinstance(message, dict) else {"": message}
    role, content = message.get("role", message.get("from")), message.get("content", message.get("value"))
    calls = [_as_text(message[key]) for key in ("reasoning_content", "tool_calls") if message.get(key)]
    if role is None or not (isinstance(content, (str, list)) or (content is None and calls)):
        raise _malformed(f"a turn needs 'role' and 'content', or 'from' and 'value', got {_shown(message)}")
    if (known := _ROLES.get(str(role).strip().lower())) is None:
        raise _malformed(f"expected a role such as 'user', 'human', 'assistant' or 'gpt', got {_shown(role)}")
    texts, images = [], _images_in(message)
    for given in [content] if isinstance(content, str) else content or []:
        part = _without_nulls(given) if isinstance(given, dict) else {"text": given}
        kind = part.get("type") or next(iter(part), None)
        if kind in _OTHER_MEDIA:
            raise _other_media(kind)
        found = _images_in(part)
        if not found and kind in ("image", "image_url"):
            found = [part.get("url", part.get("path"))]
        images += found
        if isinstance(part.get("text"), str):
            texts.append(part["text"])
        elif not found:
            raise _malformed(f"expected a part of the type 'text' or 'image', got {_shown(given)}")
    return known, "".join(texts + calls), images


def _tokenized(record: dict[str, Any]) -> Tokenized:
    width = len(_numbers(record, "input_ids"))
    fields = ("attention_mask", "labels", "position_ids", "completion_mask", "assistant_masks")
    given = {key: _numbers(record, key) for key in fields if key in record}
    if key := next((key for key, values in given.items() if len(values) != width), None):
        raise _malformed(f"it has {width} 'input_ids', but {len(given[key])} of {key!r}")
    mask = given.get("attention_mask", [1] * width)
    real = [index for index in range(width) if mask[index]]
    if "seq_lengths" in record:
        lengths = _numbers(record, "seq_lengths")
        if sum(lengths) != len(real) or min(lengths) < 1:
            raise _malformed(f"'seq_lengths' must be positive and add up to its {len(real)} tokens")
    else:  # A document starts where the positions do, or where a mask that numbers the documents changes.
        positions = given.get("position_ids", range(width))
        starts = [n for n, (i, j) in enumerate(pairwise(real), 1) if positions[j] == 0 or mask[i] != mask[j]]
        lengths = [stop - start for start, stop in pairwise([0, *starts, len(real)])]
    if not real:
        raise _malformed("it has no tokens")
    if "labels" in given:
        labels = sum(given["labels"][index] >= 0 for index in real)
    else:
        labels = sum(map(bool, given.get("completion_mask") or given.get("assistant_masks") or mask))
    return Tokenized(tuple(lengths), labels, width)


def _numbers(record: dict[str, Any], key: str) -> list[int]:
    values = record[key]
    if not isinstance(values, list) or not values or not all(isinstance(value, int) for value in values):
        raise _malformed(f"{key!r} must be a list of whole numbers, got {_shown(values)}")
    return values


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """A table gives every row all the keys. pandas fills the gaps with NaN."""
    return {key: value for key, value in fields.items() if value is not None and value == value}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _shown(value: Any, limit: int = 60) -> str:
    return text if len(text := repr(value)) <= limit else text[:limit] + "..."
