"""Proves the CuPy backend without a GPU."""
