"""The mathematics of STRO, free of SB3 and Gymnasium."""
