"""Train a clean image classifier from poisoned data (MCCI), and find the poisoned images."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
