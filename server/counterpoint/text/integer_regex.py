"""Regular expressions for exact integer ranges."""


def build_integer_regex(lowest: int, highest: int) -> str:
    """Match the JSON integers from `lowest` to `highest`, inclusive."""
    negative = [f"-{pattern}" for pattern in _build_patterns(max(1, -highest), -lowest)]
    return "|".join([*negative, *_build_patterns(max(0, lowest), highest)])


def _build_patterns(lowest: int, highest: int) -> list[str]:
    """Return patterns that together match the non-negative integers from `lowest` to `highest`.

    Each has fixed leading digits, one digit range, then a fixed number of arbitrary digits. For
    example, `1[2-5][0-9]{2}` matches 1200 to 1599.
    """
    patterns = []
    while lowest <= highest:
        num_suffix_digits, step = 0, 1
        while lowest and lowest % (10 * step) == 0 and lowest + 10 * step - 1 <= highest:
            num_suffix_digits, step = num_suffix_digits + 1, 10 * step
        prefix, first_digit = divmod(lowest // step, 10)
        digit_count = min(10 - first_digit, (highest - lowest + 1) // step)
        digit_range = f"[{first_digit}-{first_digit + digit_count - 1}]"
        patterns.append(f"{prefix or ''}{digit_range}[0-9]{{{num_suffix_digits}}}")
        lowest += digit_count * step
    return patterns
