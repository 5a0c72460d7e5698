"""Embed phrases, find failures, and verify them. Nothing here prints."""
