"""Fits a graph to a device at load: fusion and layout."""

from gerund.lower.masks import mark_masks
from gerund.lower.pipeline import lower

__all__ = ["lower", "mark_masks"]
