"""Optimizers, their state and their weights, at any precision."""

from roundel.optim.optimizers import adam

__all__ = ["adam"]
