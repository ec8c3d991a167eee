"""Giving texts their vectors: what a model is shown, and never paying it twice."""
