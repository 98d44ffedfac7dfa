"""A buffer's whole state as a description and tensors, and the file that holds them."""
