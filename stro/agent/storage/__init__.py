"""Model files and checkpoints, and their migrations."""
