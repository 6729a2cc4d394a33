"""Number formats as plain, hashable data."""
