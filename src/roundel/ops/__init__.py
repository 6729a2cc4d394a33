"""Products whose operands are quantized, forward and backward."""
