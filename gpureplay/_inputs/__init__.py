"""Turns what users pass into numbers, arrays and tensors, or into an error that names the argument."""
