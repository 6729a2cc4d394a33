"""Formats applied to arrays: blocking, scales, quantizing and packed storage."""
