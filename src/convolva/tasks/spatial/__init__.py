"""What the tasks that say where things are have in common."""
