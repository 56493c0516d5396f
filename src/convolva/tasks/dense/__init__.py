"""What the tasks that answer for every pixel have in common: semantic and segment."""
