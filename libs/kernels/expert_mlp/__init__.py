"""The SwiGLU experts of a mixture-of-experts layer, as grouped matmuls."""
