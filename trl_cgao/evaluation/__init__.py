"""Measuring trained models on held-out data."""

from .evaluate import evaluate
from .options import EvaluationOptions

__all__ = ["EvaluationOptions", "evaluate"]
