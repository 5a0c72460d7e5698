"""The mixture, the selection, and the run that takes a model through all stages."""
