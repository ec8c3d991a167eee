"""Pictures of a diagnosis. They need the `plot` extra."""

import os
from typing import TYPE_CHECKING

import numpy as np

from hei_store.analysis.diversity import Diagnosis
from hei_store.errors import InputError, needs_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_diversity(diagnosis: Diagnosis, path: str | os.PathLike[str] | None = None) -> "Figure":
    """How often each raw coordinate and each learned atom is selected, side by side.

    With a `path`, also save it in the format that the suffix names. No window is opened.
    """
    with needs_extra("plot"):
        from matplotlib.figure import Figure
    families = {"Raw coordinates": diagnosis.coordinates, "Learned atoms": diagnosis.learned}
    shown = {title: view for title, view in families.items() if view}
    figure = Figure(figsize=(4 * len(shown), 3), layout="constrained")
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
    if path is not None:
        try:
            figure.savefig(path, dpi=100)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot save the plot as {os.fspath(path)}: {error}") from error
    return figure
