"""The probe: running a small copy of an architecture to find the fastest way to train it with the right gradient."""
