"""Mix-CPT's loss and its gradient, as pure functions of arrays."""
