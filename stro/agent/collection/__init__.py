"""Playing a rollout, and serving its callbacks."""
