"""Text over a picture."""

import functools
import textwrap

from PIL import Image, ImageDraw, ImageFont

Rows = tuple[tuple[str, str], ...]

_TEXT_PIXELS, _LINE_CHARACTERS = 13, 90
INK, PAPER = (255, 255, 255, 255), (14, 18, 26, 195)


@functools.lru_cache(maxsize=8)
def panel(rows: Rows, scale: float, swatch: tuple[int, ...] | None = None) -> Image.Image:
    """Return rows of a label and a text on a dark ground, with a patch of colour after the last."""
    font, pad, pitch = font_at(scale), round(6 * scale), round(18 * scale)
    labels, texts = (
        max(round(font.getlength(cell)) for cell in column) for column in zip(*rows, strict=True)
    )
    indent = labels + pad + (round(10 * scale) if labels and texts else 0)
    width = indent + texts + pad + (pitch if swatch else 0)
    image = Image.new("RGBA", (width, len(rows) * pitch + 2 * pad), PAPER)
    draw = ImageDraw.Draw(image)
    for index, (label, text) in enumerate(rows):
        draw.text((pad, pad + index * pitch), label, (170, 186, 206), font)
        draw.text((indent, pad + index * pitch), text, INK, font)
    if swatch:
        left, top = indent + pad + font.getlength(rows[-1][1]), image.height - pad - pitch
        draw.rectangle((left, top + 2 * scale, left + 12 * scale, top + 14 * scale), swatch, INK)
    return image


def paragraph(text: str, scale: float, width: int) -> Image.Image:
    """Return a text on a dark ground, wrapped to about `width` pixels."""
    character = font_at(scale).getlength(text) / max(len(text), 1)
    count = min(max(int(0.85 * width / max(character, 1)), 8), _LINE_CHARACTERS)
    return panel(tuple(("", line) for line in textwrap.wrap(text, count, max_lines=12) or [""]), scale)


def message_over(picture: Image.Image | None, text: str, size: tuple[int, int], scale: float) -> Image.Image:
    """Return a picture at `size`, or a plain ground, dimmed and with a text in its middle."""
    image = Image.new("RGBA", size, (90, 96, 108, 255))
    if picture:
        image.alpha_composite(picture.resize(size))
    image.alpha_composite(Image.new("RGBA", size, PAPER))
    words = paragraph(text, 1.2 * scale, size[0])
    image.alpha_composite(words, (max(size[0] - words.width, 0) // 2, max(size[1] - words.height, 0) // 2))
    return image


@functools.lru_cache(maxsize=8)
def font_at(scale: float) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Return the panels' font."""
    return ImageFont.load_default(max(round(_TEXT_PIXELS * scale), 1))
