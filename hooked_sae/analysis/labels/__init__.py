"""Generate and score names for latents with a language model."""
