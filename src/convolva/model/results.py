"""The list that `predict` returns, which a notebook shows as a gallery."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from convolva.data.records import counted
from convolva.data.sources import Frame, ImageSource
from convolva.tasks.decoder import Answer

SHOWN = 12


class Results(list[Any]):
    """It keeps the first few images, since one that was given in memory could not be found again."""

    def __init__(self, answers: Iterable[Answer], names: Sequence[str]) -> None:
        super().__init__()
        self._names, self._sources = names, dict[tuple[str, int | None], ImageSource]()
        for result, source in answers:
            self.append(result)
            if len(self) <= SHOWN and not isinstance(source, Frame):
                self._sources[result.image, result.page] = source

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as for another process, is a plain list."""
        return list, (list(self),)

    def _repr_html_(self) -> str:
        from convolva.tasks import notebook

        alone = len(self) == 1
        figures = [one.figure(self._sources.get((one.image, one.page)), self._names, alone) for one in self[:SHOWN]]
        if alone:
            return notebook.html(*figures)
        remark = f"the first {SHOWN} are shown" if len(self) > SHOWN else ""
        return notebook.html(notebook.heading(counted(len(self), "answer"), remark), notebook.grid(figures))
