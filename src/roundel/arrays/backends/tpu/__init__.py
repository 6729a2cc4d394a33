"""A TPU's schedule: the arithmetic is traced, and its work on blocks becomes Pallas kernels.

A TPU stores arrays in tiles of 8 x 128, so XLA copies an array to cut its last axis in blocks,
and again to broadcast each scale. A kernel does both on a piece that it holds in fast memory.
"""
