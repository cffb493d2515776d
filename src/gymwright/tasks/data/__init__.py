"""A file of questions and answers, as a Gym."""
