"""The demonstration model, its data and its training loop."""
