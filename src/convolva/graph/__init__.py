"""A network as a list of operations. Only `trace`, `recognise` and `side_effects` import torch."""
