"""A legend: what the colours of a picture stand for."""

import functools
import math
from dataclasses import dataclass

from PIL import Image, ImageDraw

from treeletcl.arrays.types import Bytes
from treeletcl.render.overlay import INK, PAPER, font_at

_MAX_LABELS = 19
_MAX_TITLE = 60


@dataclass(frozen=True, eq=False)
class Legend:
    """RGB `colors` that run from one of the `limits` to the other, or else one for each of `labels`."""

    title: str
    colors: Bytes
    limits: tuple[float, float] | None = None
    labels: tuple[str, ...] = ()

    def image(self, scale: float = 1.0) -> Image.Image:
        """Return it as a panel, whose text is 13 pixels high times `scale`."""
        font, pad, pitch, bar = font_at(scale), round(8 * scale), round(18 * scale), round(13 * scale)
        title, top = " ".join(self.title.split())[:_MAX_TITLE], 2 * pad + pitch
        if self.limits:
            height = 9 * pitch
            texts = [(top + (1 - fraction) * (height - 1), text) for fraction, text in _ticks(*self.limits)]
        else:
            left_out = len(self.labels) - _MAX_LABELS
            lines = [*self.labels[:_MAX_LABELS], *[f"and {left_out} more"] * (left_out > 0)]
            height = len(lines) * pitch - pad
            texts = [(top + index * pitch + bar / 2, line) for index, line in enumerate(lines)]
        width = max([font.getlength(title), *(bar + pad + font.getlength(text) for _, text in texts)])
        image = Image.new("RGBA", (round(width) + 2 * pad, top + height + pad + pad // 2), PAPER)
        draw = ImageDraw.Draw(image)
        draw.text((pad, pad), title, INK, font)
        if self.limits:
            image.paste(Image.fromarray(self.colors[::-1, None]).resize((bar, height)), (pad, top))
        for index, (y, text) in enumerate(texts):
            draw.text((2 * pad + bar, y), text, INK, font, anchor="lm")
            if self.limits:
                draw.line((pad + bar, y, pad + bar + pad // 2, y), INK, max(round(scale), 1))
            elif index < _MAX_LABELS:
                draw.rectangle((pad, y - bar / 2, pad + bar, y + bar / 2), tuple(self.colors[index].tolist()))
        return image

    def draw_on(self, picture: Image.Image, scale: float | None = None) -> None:
        """Put it in the top right corner of an RGBA picture, by default at a size that suits the picture."""
        scale = scale or max(min(picture.size) / 640, 0.85)
        panel, margin = _panel(self, scale), round(8 * scale)
        picture.alpha_composite(panel, (max(picture.width - panel.width - margin, 0), margin))


_panel = functools.lru_cache(maxsize=4)(Legend.image)
"""A viewer draws the same one on every frame."""


def _ticks(first: float, last: float) -> list[tuple[float, str]]:
    """Return round values between two limits, each as its fraction from 0 to 1 and its text."""
    low, high = sorted((first, last))
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 6.001)
    counts = range(math.ceil(low / step - 1e-6), math.floor(high / step + 1e-6) + 1)
    form = f",.{max(-math.floor(math.log10(step) + 1e-9), 0)}f" if 1e-6 <= step <= 1e12 else ".6g"
    return [((count * step - first) / (last - first), format(count * step, form)) for count in counts]
