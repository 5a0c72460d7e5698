"""Bridging, and the choice of tokens to mark. Nothing here imports torch or prints."""
