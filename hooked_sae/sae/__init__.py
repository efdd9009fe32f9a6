"""The SAE, its activations and its files. Nothing here imports a language-model library."""
