# A baseline as its users run it: the library's own defaults, under VecNormalize.
extends: stock
only: [ppo, trpo]

all: {normalize: floats}
