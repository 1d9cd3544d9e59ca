"""What can be set, its limits and its presets. This package loads without torch."""
