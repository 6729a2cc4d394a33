"""How each back end cuts the one arithmetic into kernels. Nothing here changes a value."""
