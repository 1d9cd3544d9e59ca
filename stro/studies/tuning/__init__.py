"""Search for the settings that score best."""
