"""Any torch module, quantized by learned rounding, and its packed file."""
