"""`ladle serve`: the HTTP transport and its guards. What requests mean is in libs/generation/api."""
