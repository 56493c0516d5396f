"""Classification: one class for each picture, or any number of labels."""
