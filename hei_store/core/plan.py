"""What a recall target asks of a search."""

from typing import NamedTuple

import numpy as np

from hei_store.core.jit import step
from hei_store.core.pinning import kind_of

KS = 10, 30, 100  # a smaller k is searched as the first, and its nearer rows are easier to find
ByK = tuple[float, float, float]  # a setting at each of `KS`


# A filter may hide this many of the nearest rows unnoticed, and so gets their depth and some more.
_HIDDEN, _FILTER_MARGIN = 8, 0.02


class Plan(NamedTuple):
    depths: ByK  # of the floor, below `probes.expected_promise`; infinite to scan
    budget: int  # if positive, probe up to this many candidates instead; scan if pairs run out
    easy: float  # the closeness that the first round assumes, as a multiple of the query's fit
    hardest: float  # the least closeness that calibration speaks for
    slacks: ByK  # standard errors allowed to a candidate's sketch
    scan_slack: float  # the same in a scan; infinite for an exact one


NEVER: ByK = np.inf, np.inf, np.inf
EXACT = Plan(NEVER, 0, 0.0, 0.0, NEVER, np.inf)
PLAN = kind_of(EXACT)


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
    return _at(plan.depths, float(k)), _at(plan.slacks, float(k))
