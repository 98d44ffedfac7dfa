"""The Triton backend's machine code and fallbacks, and the checks of Triton's interpreter."""
