"""Making and stepping environments."""
