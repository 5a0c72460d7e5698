"""Hugging Face models, chat servers, label files and the cache."""
