"""Stand-ins for a GPU, under which kernels are compiled and launched but never run."""
