#!/bin/bash
cat > /app/slugs.py <<'PYTHON'
import re


def slug(title: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", title.lower()))
PYTHON
