"""Reading users' files as records, and the cache of work done on them."""
