"""Tests for a change in a language model's behaviour, in finished logs or as answers come in."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
