"""Notes and progress bars. They go to standard error, which leaves standard output to results."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if code != ord("\n")}


def printable(text: str) -> str:
    """File and class names come from anywhere: show their control characters, so that a terminal obeys none."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"  # a Windows pipe cannot take every script
    return text.translate(_CONTROLS).encode(encoding, "backslashreplace").decode(encoding)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


@contextmanager
def progress(description: str, total: int, *, show: bool = True) -> Iterator[Callable[[int], None]]:
    """A bar that vanishes when the work is done, where someone is watching. What is printed there goes above it.

    with progress("Reading", len(files)) as advance:
        advance(1)
    """
    if not show or not (sys.stderr.isatty() or "ipykernel" in sys.modules):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    console, shared = Console(stderr=True, soft_wrap=True), bool(sys.stdout and sys.stdout.isatty())
    with Progress(console=console, transient=True, refresh_per_second=4, redirect_stdout=shared) as bars:
        bar = bars.add_task(description, total=total)
        yield lambda amount: bars.advance(bar, amount)
