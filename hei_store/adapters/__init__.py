"""Translation between each framework and `Collection`."""
