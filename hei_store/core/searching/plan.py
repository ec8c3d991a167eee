"""What a recall target asks of a search, and the rules by which the search stops probing.

Each rule gives a floor, as a sum of cosines, and a search goes down to the lowest. The calibrated
one serves queries like those of the calibration. The other two read the search's own hits and
witnesses, and so also hold for queries, and for rows, that the calibration never saw.
The glossary in docs/architecture.md defines the terms.
"""

from collections.abc import Callable
from math import ceil
from typing import NamedTuple

import numpy as np

from hei_store.core.arrays import Array
from hei_store.core.machine.jit import step
from hei_store.core.machine.pinning import kind_of

KS = 10, 30, 100  # a smaller k is searched as the first, and its nearer rows are easier to find
ByK = tuple[float, float, float]  # a setting at each of `KS`

# A filter can hide about `_HIDDEN` of the nearest rows before `filter_needs_scan` notices. So a
# filtered search probes as deep as if `k` were larger by that many, and by a margin more.
_HIDDEN, _FILTER_MARGIN = 8, 0.02

# Under a filter, a search scans unless enough rows pass for probing to pay.
_SCAN_BELOW = 25_000  # passing rows, which take about as long to scan as to probe for
_LEAST_SHARE = 0.03  # of the rows; with fewer, probes find almost only rows that do not pass
_EXPECTED = 12  # passing rows among the nearest; chance gives under a third once in 400 times

# Across models, corpora, values of k and kinds of query, the floor that reaches a given recall
# rises with two cosines: the query's closeness to its k-th neighbour, and its fit. So calibration
# has only an offset to find, and easy queries stop early. Stored calibrations depend on these two.
_PER_CLOSENESS, _PER_FIT = 0.55, 0.85

_PER_SHORTFALL = 2.6  # how much less a witness counts, the further it falls short


class Plan(NamedTuple):
    depths: ByK  # of the floor, below `expected_promise`; infinite to scan
    budget: int  # if positive, probe up to this many candidates instead; scan if pairs run out
    easy: float  # the closeness that the first round assumes, as a multiple of the query's fit
    hardest: float  # the least closeness that calibration speaks for
    usual_fit: float  # that of the calibration's queries
    caution: float  # scales the rules that need no calibration; 1 at the default recall
    slack: float  # standard errors allowed to a candidate's sketch
    scan_slack: float  # the same in a scan; infinite for an exact one


NEVER: ByK = np.inf, np.inf, np.inf
EXACT = Plan(NEVER, 0, 0.0, 0.0, 0.0, 0.0, np.inf, np.inf)
PLAN = kind_of(EXACT)


def filter_needs_scan(passing: int, live: int, nearest_pass: Callable[[int], Array]) -> bool:
    """Whether probes could miss the hits. `nearest_pass(n)` marks which of the `n` nearest pass.

    Probing deeper is enough while a filter only thins the rows. If it hides the query's own
    neighbourhood, the hits share few hyperedges with the query, and only a scan finds them.
    """
    if passing < _SCAN_BELOW or (share := passing / live) < _LEAST_SHARE:
        return True
    return bool(3 * nearest_pass(ceil(_EXPECTED / share)).mean() < share)


@step
def expected_promise(closeness: float, fit: float) -> float:
    """What the calibrated floor is measured down from."""
    return _PER_CLOSENESS * closeness + _PER_FIT * fit


@step
def evident_floor(plan: Plan, promise: float, closeness: float, fit: float) -> float:
    """The floor that the hits so far call for, given their mean `promise`.

    If they only just cleared the floor, others lie just below it, so it must be a margin lower.
    The margin widens on two signs that the atoms describe this neighbourhood badly: the query fits
    them worse than usual, or its hits are closer than their promise explains. The constants were
    fitted on prose, catalogues, tickets, logs and mixtures of them; see the `recall` benchmark.
    """
    misfit = max(plan.usual_fit - fit - 0.08, 0.0)
    unexplained = max(closeness - 0.9 * promise, 0.0)
    return promise - plan.caution * (0.1 + 0.1 * promise + misfit + 0.5 * unexplained)


@step
def needs_witnesses(plan: Plan, closeness: float) -> bool:
    """Always from the default recall up. Below it, only if the hits are unusually far."""
    return plan.caution >= 1 or (1 - plan.caution) * closeness <= 0.13 * plan.easy * plan.usual_fit


@step
def is_doubtful(plan: Plan, closeness: float, fit: float) -> bool:
    """Whether the hits or the atoms leave more of the query unexplained than is usual."""
    usual = plan.caution * plan.usual_fit
    return closeness < 0.9 * plan.easy * usual or fit < 0.85 * usual


@step
def witness_floor(plan: Plan, promise: float, shortfall: float, closeness: float) -> float:
    """The floor that a witness calls for, whose closeness is `shortfall` too low to be a hit.

    A near miss asks for a floor under its own promise. One that misses by most of the hits'
    `closeness`, as the best of some unrelated rows does, asks for nothing.
    """
    return (
        promise
        + _PER_SHORTFALL * shortfall * abs(shortfall) / max(closeness, 0.05)
        - 0.1 * plan.caution
    )


@step
def greatest_shortfall(floor: float, closeness: float) -> float:
    """Past this, even a witness of slight promise calls for no lower floor."""
    return (max(closeness, 0.05) * floor / _PER_SHORTFALL) ** 0.5  # type: ignore[no-any-return]


@step
def _at(settings: ByK, k: float) -> float:
    """The setting for this `k`, interpolated in its logarithm."""
    if k <= KS[0] or k >= KS[2]:
        return settings[0 if k <= KS[0] else 2]
    low = int(k >= KS[1])
    share = np.log(k / KS[low]) / np.log(KS[low + 1] / KS[low])
    return (1 - share) * settings[low] + (share * settings[low + 1] if share else 0.0)  # type: ignore[no-any-return]


@step
def settings_for(plan: Plan, k: int, selectivity: float) -> tuple[float, float]:
    """The depth and the slack. A filter's best rows rank lower overall, and may nearly tie."""
    if selectivity < 1:
        return _at(plan.depths, (k + _HIDDEN) / selectivity) + _FILTER_MARGIN, plan.scan_slack
    return _at(plan.depths, float(k)), plan.slack
