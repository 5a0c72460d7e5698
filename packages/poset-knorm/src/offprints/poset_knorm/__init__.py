"""Differentially private counts of partially ordered answers, with exactly sampled K-norm noise."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
