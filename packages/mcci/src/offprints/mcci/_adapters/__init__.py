"""Backbones by name, and users' images."""
