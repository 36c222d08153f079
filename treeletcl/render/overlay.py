"""Text over a picture."""

import functools
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

_TEXT_PIXELS = 13
_INK, _PAPER = (255, 255, 255, 255), (14, 18, 26, 170)


@functools.lru_cache(maxsize=8)
def panel(
    rows: Sequence[tuple[str, str]], scale: float, swatch: tuple[int, ...] | None = None
) -> Image.Image:
    """Return rows of a label and a text on a dark ground, with a patch of colour after the last."""
    font, pad, pitch = _font(round(_TEXT_PIXELS * scale)), round(8 * scale), round(18 * scale)
    labels, texts = (
        max(round(font.getlength(cell)) for cell in column) for column in zip(*rows, strict=True)
    )
    width = labels + texts + 3 * pad + (pitch if swatch else 0)
    image = Image.new("RGBA", (width, len(rows) * pitch + 2 * pad), _PAPER)
    draw = ImageDraw.Draw(image)
    for index, (label, text) in enumerate(rows):
        draw.text((pad, pad + index * pitch), label, (170, 186, 206), font)
        draw.text((labels + 2 * pad, pad + index * pitch), text, _INK, font)
    if swatch:
        left, top = labels + 3 * pad + font.getlength(rows[-1][1]), image.height - pad - pitch
        draw.rectangle((left, top + 2 * scale, left + 12 * scale, top + 14 * scale), swatch, _INK)
    return image


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)
