"""Whether a picture holds an object, its one box, and its class."""
