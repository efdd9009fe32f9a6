"""Other libraries' files. A reader returns the arguments of `SAE.from_weights`."""
