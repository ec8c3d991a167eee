"""Pictures of a diagnosis and of index quality. They need the `plot` extra."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from hei_store.analysis.diversity import Diagnosis
from hei_store.analysis.quality import IndexQuality
from hei_store.model.errors import InputError, needs_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_diversity(diagnosis: Diagnosis, path: str | os.PathLike[str] | None = None) -> Figure:
    """How often each raw coordinate and each learned atom is selected, side by side.

    With a `path`, also save it in the format that the suffix names. No window is opened.
    """
    families = {"Raw coordinates": diagnosis.coordinates, "Learned atoms": diagnosis.learned}
    shown = {title: view for title, view in families.items() if view}
    figure = _figure(width=4 * len(shown))
    panels = figure.subplots(1, len(shown), sharey=True, squeeze=False)[0]
    for panel, (title, view) in zip(panels, shown.items(), strict=True):
        use = np.sort(view.counts)[::-1] / np.mean(view.counts)
        panel.stairs(use, fill=True, color="C1" if view is diagnosis.coordinates else "C0")
        panel.axhline(1, color="black", linewidth=0.8, linestyle="--")
        panel.set(xlabel="features, most used first", xlim=(-0.01 * len(use), len(use)))
        panel.set_yscale("symlog", linthresh=1)
        panel.yaxis.set_major_formatter("{x:g}")
        panel.set_title(f"{title}\nentropy {view.normalised_entropy:.3f}, Gini {view.gini:.3f}")
    panels[0].set_ylabel("selections, times an even share")
    return _saved(figure, path)


def plot_recall(
    measured: Mapping[float, IndexQuality], path: str | os.PathLike[str] | None = None
) -> Figure:
    """Recall against median latency, from the result of `evaluate` at each recall target."""
    figure, targets = _figure(width=5), sorted(measured)
    points = [(measured[target].p50_ms, measured[target].recall) for target in targets]
    panel = figure.subplots()
    panel.plot(*zip(*points, strict=True), marker="o")
    for target, point in zip(targets, points, strict=True):
        panel.annotate(f"{target:g}", point, xytext=(5, -12), textcoords="offset points")
    panel.set(xlabel="median ms a query", ylabel="recall against exact search")
    panel.set_title("What each recall target gives")
    panel.margins(0.15)
    panel.grid(alpha=0.3)
    return _saved(figure, path)


def _figure(width: float) -> Figure:
    with needs_extra("plot"):
        from matplotlib.figure import Figure
    return Figure(figsize=(width, 3), layout="constrained")


def _saved(figure: Figure, path: str | os.PathLike[str] | None) -> Figure:
    if path is not None:
        try:
            figure.savefig(path, dpi=100)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot save the plot as {os.fspath(path)}: {error}") from error
    return figure
