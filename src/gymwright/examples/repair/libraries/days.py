"""Count days in the Gregorian calendar."""

LENGTHS = [31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31]


def is_leap(year: int) -> bool:
    return year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)


def day_of_year(year: int, month: int, day: int) -> int:
    """The first of January is day 1."""
    leap_day = is_leap(year) and month > 2
    return sum(LENGTHS[: month - 1]) + leap_day + day
