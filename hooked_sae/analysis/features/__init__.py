"""Statistics and examples of each latent."""
