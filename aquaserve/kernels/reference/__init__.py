"""Plain PyTorch: the definition of every kernel, and differentiable where training needs it."""
