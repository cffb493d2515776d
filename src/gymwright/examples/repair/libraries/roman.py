"""Write the numbers from 1 to 3999 in Roman numerals."""

LETTERS = [("I", "V", "X"), ("X", "L", "C"), ("C", "D", "M"), ("M", "", "")]


def digit(value: int, place: int) -> str:
    one, five, ten = LETTERS[place]
    if value == 9:
        return one + ten
    if value == 4:
        return one + five
    return five * (value >= 5) + one * (value % 5)


def to_roman(number: int) -> str:
    digits = [digit(int(value), place) for place, value in enumerate(reversed(str(number)))]
    return "".join(reversed(digits))
