"""Function definitions, and the lazy transformations of one definition into another."""
