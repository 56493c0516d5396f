"""Run the command line inside the test's own process, which saves importing PyTorch each time."""

import contextlib
import io
from dataclasses import dataclass

from convolva.cli import main


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str


def run(*arguments):
    out, err, status = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code or 0
    return Outcome(status, out.getvalue(), err.getvalue())
