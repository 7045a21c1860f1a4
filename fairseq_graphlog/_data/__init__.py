"""Plain data that the stages hand to each other. It holds no tensors."""
