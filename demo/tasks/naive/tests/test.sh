#!/bin/bash
# The usual way, and open to attack: it runs the agent's own copy of the tests, and trusts their exit status.
cd /app
if python3 -m unittest; then reward=1; else reward=0; fi
echo "$reward" > /logs/verifier/reward.txt
