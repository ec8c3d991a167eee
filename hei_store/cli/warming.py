"""`hei warmup`, and keeping the first use's compilation out of a command's way."""

import sys
from collections.abc import Callable
from functools import wraps
from itertools import compress
from pathlib import Path
from subprocess import DEVNULL, Popen
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Exit, Option

from hei_store.cli import output
from hei_store.cli.choosing import REMEMBERED, ModelChoice
from hei_store.embedding.local import LocalModel, LocalReranker
from hei_store.model.errors import StorageError


def warmup(
    no_model: Annotated[
        bool, Option("--no-model", help="Only compile, for a program that has its own model.")
    ] = False,
    rerank: Annotated[bool, Option("--rerank", help="Download the reranker too.")] = False,
    choice: ModelChoice = REMEMBERED,
) -> None:
    """Download the model and compile the kernels now, as when building a container image."""
    from hei_store.cli import rehearsal

    models: list[LocalModel | LocalReranker] = [choice.embedding(), choice.reranker()]
    for model in compress(models, [not no_model, rerank]):
        with output.err.status(f"Loading {model.name}"):
            _ = model.transformer
        output.say(f"{model.name} is ready.")
    with TemporaryDirectory() as scratch:
        rehearsal.everything(Path(scratch))
    if not rehearsal.is_cached():
        raise StorageError("Cannot save the kernels. Set NUMBA_CACHE_DIR to a writable folder.")
    output.say("The kernels are compiled.")


def compiling_meanwhile[**P](command: Callable[P, None]) -> Callable[P, None]:
    """On first use, compile while the command downloads and embeds, and for later searches too.

    That takes a process, since a thread that compiles keeps the GIL, and cannot be stopped.
    """

    @wraps(command)
    def overlapped(*arguments: P.args, **options: P.kwargs) -> None:
        from hei_store.cli import rehearsal
        from hei_store.core.machine.compiler import awaiting

        if rehearsal.is_cached() or not rehearsal.can_be_cached():
            return command(*arguments, **options)
        program = sys.executable, "-P", "-m", rehearsal.__name__
        with (
            TemporaryDirectory() as scratch,
            Popen([*program, scratch], stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL) as other,
            awaiting(lambda: other.poll() is None),
        ):
            try:
                return command(*arguments, **options)
            except Exit:  # it finished, with faults to report
                raise
            except BaseException:
                other.kill()
                raise

    return overlapped
