"""stro's own networks, and the one bridge from any SB3 policy to the mathematics."""
