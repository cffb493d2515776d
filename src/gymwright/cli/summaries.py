"""A run's figures, as text."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gymwright.runs.summary import Summary


def number(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"


def table(lines: dict[str, object]) -> str:
    return "\n".join(f"{label + ':':<20}{value}" for label, value in lines.items() if value != "")


def counted(counts: dict[str, int]) -> str:
    return "; ".join(f"{count} {name}" for name, count in list(counts.items())[:6])


def described(summary: "Summary") -> dict[str, object]:
    return {
        "Run": summary.run,
        "Mean reward": f"{number(summary.mean_reward)}  ({summary.rollouts - summary.invalid} graded)",
        "Invalid": f"{summary.invalid}" + (f"  ({counted(summary.causes)})" if summary.invalid else ""),
        "Retried": summary.retried or "",
        "Flagged": counted(summary.flags),
        "Ended by": counted(summary.stops),
        "Tokens sampled": f"{summary.completion_tokens:,}" if summary.completion_tokens else "",
    }
