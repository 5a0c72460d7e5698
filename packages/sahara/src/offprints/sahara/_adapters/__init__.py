"""Hooks and forward passes on Hugging Face decoders."""
