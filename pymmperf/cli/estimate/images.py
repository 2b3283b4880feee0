"""The size of an image that a record refers to, from its header alone."""

import base64
import binascii
import io
import os
import warnings
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pymmperf.cli.estimate.records import UnusableRecord


def read_size(reference: Any, root: Path) -> tuple[int, int]:
    """Return the height and the width. Nothing is downloaded."""
    from PIL import Image

    source = _source(reference, root)
    name = source if isinstance(source, Path) else "an embedded image"
    if isinstance(source, Path) and not os.path.isfile(source):
        raise UnusableRecord("missing image", f"there is no file {source}")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow warns of large images and odd metadata, and neither is decoded.
            with Image.open(source) as image:
                return image.height, image.width
    except Image.UnidentifiedImageError:
        raise UnusableRecord("broken image", f"{name} has no header of a known format") from None
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise UnusableRecord("broken image", f"{name}: {getattr(error, 'strerror', None) or error}") from None


def _source(reference: Any, root: Path) -> Path | io.BytesIO:
    if isinstance(reference, dict):  # The image type of Hugging Face's data sets, or OpenAI's `image_url`.
        reference = reference.get("bytes") or reference.get("path") or reference.get("url")
    if isinstance(reference, bytes):
        return io.BytesIO(reference)
    if not isinstance(reference, str) or not reference:
        raise UnusableRecord("malformed record", f"an image must be a path or bytes, got {repr(reference)[:60]}")
    if reference.startswith(("http://", "https://")):
        raise UnusableRecord("remote image", f"{reference[:200]} is not downloaded; save it, and give its path")
    if reference.startswith("data:"):
        try:
            return io.BytesIO(base64.b64decode(reference.partition(",")[2]))
        except (binascii.Error, ValueError):
            raise UnusableRecord("broken image", "an embedded image is not valid base64") from None
    return root / (unquote(reference.removeprefix("file://")) if reference.startswith("file://") else reference)
