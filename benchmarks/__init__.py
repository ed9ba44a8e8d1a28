"""Ladle against its peers, side by side. Run `make bench` or `make gpu-check`."""
