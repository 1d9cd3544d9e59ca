"""The algorithms of SB3 and sb3-contrib that STRO is measured against."""
