"""Scoring generated answers with reward functions, which have the signature that TRL uses."""
