"""The steps between a chat template and a token sequence: laying out turns, and checking that nothing was lost."""
