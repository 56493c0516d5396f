"""Instance segmentation: any number of objects, each with a class, a box and a mask."""
