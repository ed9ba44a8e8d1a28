"""OpenAI's requests and responses on an open generator. Nothing here knows about HTTP."""
