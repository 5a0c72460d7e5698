"""The layer's formula, the spectral bases and the measures, as functions of arrays."""
