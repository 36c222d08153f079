"""Writing pictures. Each is marked in its metadata, and only a marked one is ever overwritten."""

import os
from pathlib import Path
from typing import Any, BinaryIO

from PIL import ExifTags, Image

from treeletcl.files.writing import Kind, StrPath

_MARK = "Drawn by treeletcl"
_SEARCHED_BYTES = 4096


def image_format(path: StrPath) -> str:
    """Return Pillow's name for the format of a file that is to be written."""
    suffix = Path(path).suffix.lower()
    name = "PNG" if suffix == ".png" else Image.registered_extensions().get(suffix)
    if name is None or (name != "PNG" and name not in Image.SAVE):
        raise ValueError(f"cannot tell a picture format from the name {path}; use .png, .jpg, .webp or .gif")
    return name


def write_image(image: Image.Image, file: BinaryIO, name: str, **options: Any) -> None:
    """Save in the format `name` with Pillow's `options`, and with the mark where the format has room."""
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = _MARK
    image.save(file, name, exif=exif.tobytes(), comment=_MARK if name == "GIF" else None, **options)


def _has_mark(file: BinaryIO) -> bool:
    """WebP keeps its EXIF at the end, and the other formats near the start."""
    head = file.read(_SEARCHED_BYTES)
    file.seek(max(file.seek(0, os.SEEK_END) - _SEARCHED_BYTES, 0))
    return _MARK.encode() in head + file.read()


PICTURE = Kind("marked as a picture that treeletcl drew", _has_mark)
"""Any other picture may be a photo, or the texture of the mesh that the scene was built from."""
