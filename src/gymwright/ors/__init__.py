"""The Open Reward Standard: its wire format, a server for any Gym, and a client that is a Gym."""
