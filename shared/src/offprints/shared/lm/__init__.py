"""Language models, local and served. Names load lazily, so `client` and `chat` need no torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
