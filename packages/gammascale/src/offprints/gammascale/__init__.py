"""Set a network's feature-learning strength, and the learning rate that goes with it."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
