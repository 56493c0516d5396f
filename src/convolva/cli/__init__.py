"""The command line. A command is the function of the same name in the module of the same name.

Typer imports every command's module, so each imports the rest of the package inside its function.
"""

from __future__ import annotations

import atexit
import errno
import gc
import os
import re
import stat
import sys
from collections.abc import Sequence

from convolva.errors import InputError
from convolva.host.console import note
from convolva.host.memory import shortage_explained

# An option, or a word that Typer would expand on Windows, whose shells leave that to the program.
_NEEDS_PARSING = re.compile(r"^[-~]|[*?[%$]")


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit with 0 on success, 2 for a mistake in the call or the input, and 1 for anything else."""
    if arguments is None:  # the process is ours; collecting among PyTorch's objects slows a short run
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    try:
        try:
            with shortage_explained("Use a smaller network or input, or a computer with more memory."):
                _run(arguments)
        finally:
            print(end="", flush=True)  # here, where a failure can still be answered
    except (InputError, OSError) as error:
        if _reader_has_left(error):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would flush again as it exits
            sys.exit(1)
        note(f"error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)


def _run(arguments: Sequence[str] | None) -> None:
    """Typer takes a quarter of the time of a prediction to start, so a call with nothing to parse goes round it."""
    given = list(sys.argv[1:] if arguments is None else arguments)
    words = [word for word in given[1:] if word != "--json"]
    if given[:1] == ["predict"] and len(words) > 1 and not any(map(_NEEDS_PARSING.search, words)):
        try:
            from convolva.cli.answers import print_answers
            from convolva.model import load

            return print_answers(load(words[0]), words[1:], as_json="--json" in given)
        except KeyboardInterrupt:
            sys.exit(130)  # as Typer does
    from convolva.cli.application import application

    application()(arguments, prog_name="convolva")


def _reader_has_left(error: Exception) -> bool:
    """As `head` does once it has seen enough. Windows reports that as an invalid argument, with no file's name."""
    if isinstance(error, OSError) and error.errno == errno.EINVAL and error.filename is None:
        return stat.S_ISFIFO(os.fstat(1).st_mode)
    return isinstance(error, BrokenPipeError)
