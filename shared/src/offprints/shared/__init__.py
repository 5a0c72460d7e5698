"""What the offprints packages have in common.

This is no user API. Within one major version it only grows, so that packages released at different
times install together.
"""
