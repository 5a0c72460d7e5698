"""The samplers, the mechanism and its audit. They print nothing."""
