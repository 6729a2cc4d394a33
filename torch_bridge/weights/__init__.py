"""Weights between torch's state dicts and flax's parameters."""
