"""Using a trained model: `ladle generate`, and the flags that it shares with `ladle chat` and `ladle serve`."""
