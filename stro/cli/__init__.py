"""The `stro` command."""
