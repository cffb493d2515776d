"""Training with verl. Its config names the classes in `gymwright.verl.loop`, which alone imports it."""
