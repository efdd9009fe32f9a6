"""Analysis of trained SAEs: features, probes, comparison, interventions and circuits."""
