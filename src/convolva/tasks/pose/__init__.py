"""Pose estimation of several instances: objects, each with a class, a box and named points."""
