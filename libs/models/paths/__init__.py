"""The two ways to run a model for which forest attention is not enough: mixers.py and stock.py."""
