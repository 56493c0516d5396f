"""The page at `/`, and the answers that it shows."""

from __future__ import annotations

import base64
import hashlib
import json
from functools import partial
from typing import IO, Any

from convolva.data.sources import Header
from convolva.model.predictor import Model
from convolva.report.markup import render
from convolva.report.sketch import Sketch, data_uri
from convolva.serve.memory import SHOWN
from convolva.serve.uploads import body_of
from convolva.tasks.decoder import Failure, Result
from convolva.tasks.drawing import Palette
from convolva.tasks.thresholds import Threshold


class Page:
    def __init__(self, model: Model, threshold: Threshold) -> None:
        self._config = config = model.config.at(threshold)
        # Not a random number, which would differ between the processes of one server. The answer for a blank image
        # stands for the weights.
        self.model_id = hashlib.sha256(ascii((model.title, config, model.example())).encode()).hexdigest()[:16]
        self.heading = render("heading.html", title=model.title, config=config).decode()
        self.html = render("server/page.html", title=model.title, config=config, model_id=self.model_id)
        # Its one script may run, and nothing may reach another site.
        digest = base64.b64encode(hashlib.sha256(render("server/page.js")).digest()).decode()
        policy = (
            f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'; "
            "connect-src 'self'; frame-ancestors 'none'"
        )
        self.headers = {"Content-Security-Policy": policy, "Cache-Control": "no-store", "Convolva-Model": self.model_id}

    def refusal(self, failure: Failure) -> bytes:
        return render("server/answer.html", result=failure, sketch=None)

    def drawn(self, results: list[Result], file: IO[bytes]) -> bytes:
        """It is drawn here because a browser cannot show a TIFF or 16 bits."""
        file.seek(0)
        # A JPEG is decoded at twice what is needed, and the page takes it as it comes.
        decoded = self._config.resize.decode(file.read(), needed=partial(_shown, side=SHOWN // 2))
        header = decoded.header
        source = data_uri(decoded.resized(*_shown(header)), SHOWN)
        sketch = Sketch(source, header.width, header.height, Palette(self._config.names))
        results[0].mark(sketch)
        answer = _indented(body_of(results))
        return render("server/answer.html", result=results[0], pages=len(results), sketch=sketch, answer=answer)


def _shown(size: Header, side: int = SHOWN) -> tuple[int, int]:
    scale = min(side / max(size.width, size.height), 1)
    return max(round(size.width * scale), 1), max(round(size.height * scale), 1)


def _indented(fields: dict[str, Any]) -> str:
    """JSON with a line for each field, and for each item of a list of objects."""

    def value(item: Any) -> str:
        if item and isinstance(item, list) and isinstance(item[0], dict):
            return "[\n    " + ",\n    ".join(map(value, item)) + "\n  ]"
        return json.dumps(item, ensure_ascii=False)

    return "{\n" + ",\n".join(f'  "{key}": {value(item)}' for key, item in fields.items()) + "\n}"
