"""Comparisons of two SAEs, or of a crosscoder's two sources."""
