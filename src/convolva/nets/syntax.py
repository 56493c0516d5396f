"""The words and numbers of a line of layers, before they mean anything."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from convolva.errors import InputError

MAX_NUMBER = 1_000_000
_SPELLINGS = {"padding": "pad", "p": "pad", "s": "stride", "strides": "stride"}


@dataclass(frozen=True, slots=True)
class Phrase:
    """One layer as typed, such as `conv 64 5x5 pad=2`. Reading a setting removes it, so what is left is a mistake."""

    position: int
    text: str
    word: str
    values: list[str] = field(default_factory=list)
    options: dict[str, str] = field(default_factory=dict)

    def error(self, problem: str) -> InputError:
        return InputError(f'Layer {self.position}, "{self.text[:80]}", {problem}.')

    def take(self, name: str, *, positional: bool = True) -> str | None:
        """A setting given as `name=value`, or else the next bare value."""
        if name in self.options:
            return self.options.pop(name)
        return self.values.pop(0) if positional and self.values else None

    def count(self, name: str, default: int | None = None, *, positional: bool = True) -> int:
        text = self.take(name, positional=positional)
        if text is not None:
            return self.whole(name, text)
        if default is None:
            raise self.error(f"needs a number for its {name}")
        return default

    def pair(self, name: str, default: tuple[int, int], *, positional: bool = True) -> tuple[int, int]:
        text = self.take(name, positional=positional)
        return default if text is None else self.whole_pair(name, text)

    def whole_pair(self, name: str, text: str, least: int = 1) -> tuple[int, int]:
        """Height and width, typed as `5` or `5x3`."""
        height, cross, width = text.partition("x")
        return self.whole(name, height, least), self.whole(name, width if cross else height, least)

    def whole(self, name: str, text: str, least: int = 1) -> int:
        if not re.fullmatch(r"[0-9]{1,7}", text) or not least <= int(text) <= MAX_NUMBER:
            raise self.error(f"needs a whole number from {least} to {MAX_NUMBER:,} for its {name}, not {text[:20]!r}")
        return int(text)

    def finish(self, usage: str) -> None:
        if extra := [*self.values, *(f"{name}=" for name in self.options)]:
            raise self.error(f"has no use for {extra[0][:20]!r}. It is written: {usage}")


def phrases(line: str) -> list[str]:
    """The text of each layer. A new line separates them as a comma does."""
    return [text for part in re.split(r"[,;\n]", line) if (text := " ".join(part.split()))]


def parse(position: int, text: str) -> Phrase:
    plain = text.lower().replace("\N{MULTIPLICATION SIGN}", "x")
    plain = re.sub(r"(?<=\d) ?x ?(?=\d)", "x", re.sub(r" ?= ?", "=", plain))
    word, *tokens = plain.split()
    phrase = Phrase(position, text, word.replace("_", "").replace("-", ""))
    for token in tokens:
        name, equals, value = token.partition("=")
        if token in ("same", "valid"):
            name, equals, value = "pad", "=", token
        name = _SPELLINGS.get(name, name)
        if not equals:
            phrase.values.append(token)
        elif name in phrase.options:
            raise phrase.error(f"gives its {name} twice")
        else:
            phrase.options[name] = value
    return phrase
