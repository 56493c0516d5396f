"""Pictures and labels: reading, splitting, checking and augmenting them. Nothing here imports PyTorch."""
