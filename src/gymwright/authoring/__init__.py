"""Write an environment as a Python class, and play that class as a Gym."""
