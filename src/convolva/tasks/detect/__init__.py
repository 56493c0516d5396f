"""Any number of objects, each with a box and a class."""
