"""A model behind HTTP.

app.py      the routes                       page.py       the page at /, and its drawn answers
limits.py   what they let in                 admission.py  refusing a request before it is read
lanes.py    ordinary and large uploads       batching.py   requests that are answered together
uploads.py  from files to results            decoders.py   the processes that read those files
"""

from convolva.serve.app import application
from convolva.serve.limits import Limits
from convolva.serve.listening import run

__all__ = ["Limits", "application", "run"]
