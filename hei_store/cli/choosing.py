"""The options that choose a model, which several commands share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from inspect import Parameter, signature
from typing import Annotated, Any, Literal

from typer import Option

from hei_store.embedding.local import DEFAULT_MODEL, LocalModel, LocalReranker

_option = partial(Option, rich_help_panel="Model")


@dataclass(frozen=True)
class ModelChoice:
    model: Annotated[
        str | None,
        _option(
            "--model",
            "-m",
            help="A sentence-transformers model, by hub name or folder. The store remembers it.",
        ),
    ] = None
    revision: Annotated[
        str | None, _option(help="The model's branch, tag or commit. The store remembers it.")
    ] = None
    int8: Annotated[
        bool,
        _option("--int8", help="Embed faster, and a little less exactly. The store remembers it."),
    ] = False
    query_prompt: Annotated[
        str | None, _option(help="Put before each question, as 'query: ' for e5.")
    ] = None
    passage_prompt: Annotated[
        str | None, _option(help="Put before each passage, as 'passage: ' for e5.")
    ] = None
    device: Annotated[
        str | None, _option(envvar="HEI_DEVICE", help="Where models run: cpu, cuda or mps.")
    ] = None
    runtime: Annotated[
        Literal["onnx", "torch"] | None,
        _option(envvar="HEI_RUNTIME", help="By default onnx, if the model has an export."),
    ] = None
    # A store never remembers this, or searching someone else's file could run their code.
    trust_remote_code: Annotated[
        bool, _option("--trust-remote-code", help="Run the code that comes with the model.")
    ] = False

    def embedding(
        self, name: str | None = None, query: str | None = None, passage: str | None = None
    ) -> LocalModel:
        """The chosen model. The arguments are the name and prompts to use if none was given."""
        return LocalModel(
            self.model or name or DEFAULT_MODEL,
            query_prompt=query if self.query_prompt is None else self.query_prompt,
            passage_prompt=passage if self.passage_prompt is None else self.passage_prompt,
            device=self.device,
            revision=self.revision,
            int8=self.int8,
            runtime=self.runtime,
            trust_remote_code=self.trust_remote_code,
        )

    def reranker(self) -> LocalReranker:
        return LocalReranker(device=self.device, runtime=self.runtime)


REMEMBERED = ModelChoice()


def with_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer an option for each field of the command's `choice`, if it takes one."""
    own, fields = dict(signature(command).parameters), signature(ModelChoice).parameters
    if not own.pop("choice", None):
        return command

    @wraps(command)
    def expanded(**given: Any) -> None:
        choice = ModelChoice(**{name: given.pop(name) for name in fields})
        command(**given, choice=choice)

    parameters: list[Parameter] = [*own.values(), *fields.values()]
    vars(expanded)["__signature__"] = signature(command).replace(parameters=parameters)
    expanded.__annotations__ = {each.name: each.annotation for each in parameters}
    return expanded
