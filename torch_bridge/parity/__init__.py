"""Checks that a torch computation and a JAX one agree."""
