"""The contract that every source and every user of environments shares. No I/O."""
