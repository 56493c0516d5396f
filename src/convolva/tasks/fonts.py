"""A font that has a text's letters. Pillow's own has little beyond ASCII, and it finds the system's by file name."""

from __future__ import annotations

from functools import cache
from typing import cast

from PIL import ImageFont
from PIL.ImageFont import FreeTypeFont

_SYSTEM_FONTS = (
    *("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "NotoSansCJK-VF.ttc", "wqy-microhei.ttc", "wqy-zenhei.ttc"),  # Linux
    *("arial.ttf", "msyh.ttc", "YuGothR.ttc", "malgun.ttf", "Nirmala.ttf", "LeelawUI.ttf"),  # Windows
    *("Arial Unicode.ttf", "Hiragino Sans GB.ttc", "AppleSDGothicNeo.ttc"),  # macOS
)
_NO_CHARACTER = "\uffff"  # so every font draws its sign for a missing glyph


@cache
def default_font(size: int) -> FreeTypeFont:
    return cast(FreeTypeFont, ImageFont.load_default(size))


def legible(text: str, size: int) -> tuple[str, FreeTypeFont]:
    """With a font that has all of it. Without one, code points stand for the letters, and still tell names apart."""
    if not text.isascii():
        for name in _SYSTEM_FONTS:
            if all(_has(name, character) for character in text) and (font := _system_font(name, size)):
                return text, font
    return text.encode("ascii", "backslashreplace").decode(), default_font(size)


@cache
def _system_font(name: str, size: int) -> FreeTypeFont | None:
    try:
        return ImageFont.truetype(name, size)
    except OSError:
        return None


@cache
def _has(name: str, character: str) -> bool:
    font = _system_font(name, 16)
    return font is not None and bytes(font.getmask(character)) != bytes(font.getmask(_NO_CHARACTER))
