"""The page at `/`, and the answers that it shows."""

from __future__ import annotations

import base64
import hashlib
import json
from typing import Any

from convolva.data.bounded import SHOWN
from convolva.data.sources import Shrunk
from convolva.model.predictor import Model
from convolva.report.markup import render
from convolva.report.sketch import Sketch, data_uri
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

    def drawn(self, results: list[Result], shown: Shrunk | str) -> bytes:
        """It is drawn here because a browser cannot show a TIFF or 16 bits. A `str` says why there is no image."""
        if isinstance(shown, str):
            return self.refusal(Failure(results[0].image, shown))
        size = shown.original
        sketch = Sketch(data_uri(shown.image, SHOWN), size.width, size.height, Palette(self._config.names))
        results[0].mark(sketch)
        answer = _indented(body_of(results))
        return render("server/answer.html", result=results[0], pages=len(results), sketch=sketch, answer=answer)


def _indented(fields: dict[str, Any]) -> str:
    """JSON with a line for each field, and for each item of a list of objects."""

    def value(item: Any) -> str:
        if item and isinstance(item, list) and isinstance(item[0], dict):
            return "[\n    " + ",\n    ".join(map(value, item)) + "\n  ]"
        return json.dumps(item, ensure_ascii=False)

    return "{\n" + ",\n".join(f'  "{key}": {value(item)}' for key, item in fields.items()) + "\n}"
