"""Do runs side by side, here or on a Ray cluster."""
