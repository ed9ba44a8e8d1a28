"""The HTML pages of `ladle report`."""
