"""Us and the peer, in the same run."""
