"""Optimizers, their state and their weights, at any precision."""
