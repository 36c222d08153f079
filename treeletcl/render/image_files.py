"""Which format a picture's file has, and which files it may replace."""

import warnings
from pathlib import Path
from typing import BinaryIO

from PIL import Image

from treeletcl.files import Kind, StrPath

_EIGHT_BIT_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK")


def image_format(path: StrPath) -> str:
    """Return Pillow's name for the format of a file that is to be written."""
    suffix = Path(path).suffix.lower()
    name = "PNG" if suffix == ".png" else Image.registered_extensions().get(suffix)
    if name is None or (name != "PNG" and name not in Image.SAVE):
        raise ValueError(f"cannot tell a picture format from the name {path}; use .png, .jpg, .webp or .gif")
    return name


def _is_picture(file: BinaryIO) -> bool:
    """An image of 16 bits or of floats is data, such as a height map."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file) as image:
            return image.mode in _EIGHT_BIT_MODES
    except Image.DecompressionBombError:
        return True  # Pillow takes the largest frames for an attack.
    except (OSError, ValueError):
        return False


PICTURE = Kind("an 8-bit picture", _is_picture)
