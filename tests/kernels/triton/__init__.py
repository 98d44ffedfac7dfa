"""What can be proven of the Triton backend without a GPU."""
