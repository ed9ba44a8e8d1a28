"""Using a trained model: `ladle generate`, and the parts that it shares with `ladle chat`."""
