"""Named points, to a fraction of a pixel."""
