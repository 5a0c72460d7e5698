"""The unlearning losses, inner products and TOFU's metrics, as pure functions of arrays."""
