"""The manual's code blocks."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted(str(page.relative_to(ROOT)) for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")])


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def save_files(page):
    """A Python block that opens with `# name.py` is saved as that file. Gives the others, as one script."""
    scripts = []
    for block in blocks(page, "python"):
        if file := re.match(r"# (\w+\.py)\n", block):
            Path(file[1]).write_text(block)
        else:
            scripts.append(block)
    return "\n".join(scripts)


def commands(page):
    """Each on one line, without its comment."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [re.sub(r"\s+# .*", "", line) for line in lines if line.strip()]
