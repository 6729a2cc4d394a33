"""Choosing each weight's format, so that a model fits a size and loses least."""
