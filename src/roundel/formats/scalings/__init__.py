"""How blocks get their scales. `protocol` says what a scaling is, and each kind has a file."""
