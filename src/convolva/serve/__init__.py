"""A model behind HTTP.

app.py      the routes                       limits.py     what they let in
lanes.py    ordinary and large uploads       batching.py   requests that are answered together
uploads.py  from files to results            page.py       the page at /, and its drawn answers
memory.py   what an image takes to decode
"""

from convolva.serve.app import application
from convolva.serve.limits import Limits
from convolva.serve.listening import run

__all__ = ["Limits", "application", "run"]
