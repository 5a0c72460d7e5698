"""Find the attention heads that carry a behaviour (Ships and Sahara), and watch over them."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
