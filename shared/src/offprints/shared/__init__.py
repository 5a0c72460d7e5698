"""What the offprints packages have in common.

This is no user API, but it only grows: packages released at different times must install
together, so a name that a released package uses never changes.
"""
