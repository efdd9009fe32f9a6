"""Metrics of an SAE: sparsity, reconstruction error, and the spliced model's loss."""
