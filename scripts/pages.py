"""Put a measured table in its one place in the manual."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def markdown(head: list[str], *body: list[str]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *body))


def fill(page: str, name: str, text: str) -> None:
    """Replace what stands between `<!-- name -->` and `<!-- end -->`."""
    path = DOCS / page
    block = rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
    filled, count = re.subn(
        block, lambda _: f"\n{text.strip()}\n\n", path.read_text(encoding="utf-8"), count=1, flags=re.S
    )
    if not count:
        raise ValueError(f"{path} has no place marked {name}.")
    path.write_text(filled, encoding="utf-8")
