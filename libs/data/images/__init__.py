"""Images in records: finding and decoding them, and the tokens that a model's processor gives them."""
