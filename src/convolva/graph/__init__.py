"""A network as a list of operations. Only `trace` and `recognise` import torch."""
