"""The SwiGLU activation."""
