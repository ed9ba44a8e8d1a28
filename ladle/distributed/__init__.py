"""`ladle doctor --distributed`: train with each layout on the user's own ranks, and compare with one process."""
