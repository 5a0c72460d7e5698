"""Rewrite responses, score them, and summarise what flips. Nothing here prints."""
