"""How well your own data indexes: activation diversity, index quality and relevance."""

from hei_store.analysis.diversity import Diagnosis, Diversity, diagnose
from hei_store.analysis.labels import Labels, read_beir, read_pairs
from hei_store.analysis.plots import plot_diversity, plot_recall
from hei_store.analysis.quality import IndexQuality, evaluate
from hei_store.analysis.relevance import Relevance, Scores, evaluate_relevance, score_rankings

__all__ = [
    "Diagnosis",
    "Diversity",
    "IndexQuality",
    "Labels",
    "Relevance",
    "Scores",
    "diagnose",
    "evaluate",
    "evaluate_relevance",
    "plot_diversity",
    "plot_recall",
    "read_beir",
    "read_pairs",
    "score_rankings",
]
