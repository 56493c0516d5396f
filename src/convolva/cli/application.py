"""The commands, as a Typer application."""

from importlib import import_module
from typing import Annotated

import typer

from convolva import __version__

COMMANDS = (
    "demo",
    "label",
    "train",
    "predict",
    "eval",
    "compare",
    "check",
    "summary",
    "filter",
    "export",
    "serve",
)


def application() -> typer.Typer:
    app = typer.Typer(
        help="Train convolutional networks on a folder of images, and use them.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # Rich would double the time that --help takes
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback()(_options)
    for name in COMMANDS:
        app.command(name)(getattr(import_module(f"convolva.cli.{name}"), name))
    return app


def _show_version(asked: bool) -> None:
    if asked:
        print(f"convolva {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Those that come before a command."""
