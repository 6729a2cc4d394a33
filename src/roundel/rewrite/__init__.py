"""Quantizing the products of any JAX function, and reporting where precision matters."""
