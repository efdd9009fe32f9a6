"""Train, evaluate and inspect sparse autoencoders on TransformerLens models."""

import lazy_loader

__version__ = "0.2.0"

# The public names are in __init__.pyi. Each module loads on first use, so opening an SAE never
# pays for a language-model library.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
