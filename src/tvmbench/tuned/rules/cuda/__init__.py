"""Schedule rules for CUDA."""
