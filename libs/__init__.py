"""The libraries that Ladle's recipes share."""
