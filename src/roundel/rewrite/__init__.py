"""Quantizing the products of any JAX function, and reporting where precision matters."""

from roundel.rewrite.matmuls import quantize_matmuls
from roundel.rewrite.report import report_matmuls

__all__ = ["quantize_matmuls", "report_matmuls"]
