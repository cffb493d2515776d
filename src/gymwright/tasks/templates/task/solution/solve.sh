#!/bin/bash
# The reference, which proves that full marks can be had. No agent ever sees it.
python3 - <<'PYTHON' > /app/total.txt
import csv
print(sum(int(row["amount"]) for row in csv.DictReader(open("/app/orders.csv")) if row["status"] == "paid"))
PYTHON
