"""Getting images, with the tools that the machine already has."""
