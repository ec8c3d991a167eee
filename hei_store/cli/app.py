"""The list of commands, and what an error becomes: one line and an exit code."""

import io
import os
import sys
from collections.abc import Callable
from typing import Annotated

from typer import Exit, Option, Typer

from hei_store.cli import indexing, measuring, moving, output, searching, serving, upkeep, warming
from hei_store.cli.choosing import with_model_options
from hei_store.model.errors import HEIError, InputError, MissingExtraError, NotFoundError

# 1 is for a command that finished but has faults to report. Typer gives 2 for bad usage.
_EXIT_CODES = {InputError: 2, NotFoundError: 3, FileNotFoundError: 3, MissingExtraError: 5}
_STORAGE_FAULT = 4

app = Typer(name="hei", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_PANELS: dict[str, dict[str, Callable[..., None]]] = {
    "Everyday": {
        "index": warming.compiling_meanwhile(indexing.index),
        "search": searching.search,
        "forget": indexing.forget,
        "mcp": serving.mcp,
    },
    "Upkeep": {
        "info": upkeep.info,
        "check": upkeep.check,
        "compact": upkeep.compact,
        "backup": upkeep.backup,
        "warmup": warming.warmup,
    },
    "Moving": {"export": moving.export, "import": moving.import_, "reembed": moving.reembed},
    "Measuring": {"eval": measuring.evaluate, "diagnose": measuring.diagnose},
}
for _panel, _commands in _PANELS.items():
    for _name, _command in _commands.items():
        app.command(_name, rich_help_panel=_panel)(with_model_options(_command))


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        output.say(f"hei {version('hei-store')}")
        raise Exit


@app.callback()
def _hei(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Index a folder and search it, in one file. Start with: hei index FOLDER"""


def main(arguments: list[str] | None = None) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # they would garble our own
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console may lack some of a passage's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="hei")
    except (HEIError, OSError) as error:
        output.warn("Error", " ".join(str(error).splitlines()), "red")
        codes = (code for kind, code in _EXIT_CODES.items() if isinstance(error, kind))
        sys.exit(next(codes, _STORAGE_FAULT))
