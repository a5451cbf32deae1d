"""Fonts for users' text in a plot. Matplotlib's own have no Chinese, and would draw boxes."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

from pipeline.system.console import say

USUAL = "DejaVu Sans"  # which comes with Matplotlib


class Fonts:
    """The installed families that together have the characters of some texts."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.families, self._lacking = [USUAL], {c for t in texts for c in t if not c.isspace()}
        self._lacking -= _among(self._lacking, font_manager.findfont(USUAL))
        for path in _installed() if self._lacking else ():
            with suppress(OSError, RuntimeError, NotImplementedError):  # as for bitmap fonts
                if self._lacking and (found := _among(self._lacking, path)):
                    font_manager.fontManager.addfont(path)
                    self.families.append(FT2Font(path).family_name)
                    self._lacking -= found
        if self._lacking:
            say(
                f"No installed font has {' '.join(sorted(self._lacking)[:5])}, so the plot gives "
                "their Unicode numbers. Install one, such as Noto Sans CJK (fonts-noto-cjk)."
            )

    def drawable(self, text: str) -> str:
        shown = (f"[U+{ord(c):04X}]" if c in self._lacking else c for c in text)
        return " ".join("".join(shown).split())


def _among(characters: set[str], path: str) -> set[str]:
    font = FT2Font(path)
    return {character for character in characters if font.get_char_index(ord(character))}


def _installed() -> Iterator[str]:
    """Asked afresh, since Matplotlib's list lacks whatever was installed after it. Plain first."""
    paths = {path: Path(path).stem.lower() for path in font_manager.findSystemFonts()}
    ranked = sorted(paths, key=lambda p: ("regular" not in paths[p], len(paths[p]), p))
    return (path for path in ranked if "lastresort" not in paths[path])  # which has only boxes
