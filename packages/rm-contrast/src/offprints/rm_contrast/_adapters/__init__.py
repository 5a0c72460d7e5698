"""Hugging Face reward models and embedders, and the formats of preference data."""
