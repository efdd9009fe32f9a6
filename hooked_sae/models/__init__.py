"""The language model: loading, hook sites, activation extraction and splicing."""
