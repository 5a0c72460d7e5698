"""The smallest change that rewrites a classifier's top K, from its scores alone (GSBA-K)."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
