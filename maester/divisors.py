"""Helpers for the messages that say which numbers would work."""


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers))
