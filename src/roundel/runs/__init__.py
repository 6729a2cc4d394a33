"""Keeping a long run: its folder, resuming it, its progress, its needs and its report."""
