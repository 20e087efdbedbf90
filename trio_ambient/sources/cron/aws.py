"""Recognise Amazon EventBridge's schedule expressions, so that an error can translate them."""

import re

_WEEKDAY_NUMBER = re.compile(r"(?<![#/\d])[1-7](?!\d)")  # not a step, nor the 2 in `6#2`


def translate(text: str) -> str | None:
    """Our spelling of a lower-case AWS expression, or ``None`` if ``text`` is not one.

    Raises ``ValueError`` if it is one that five fields cannot express.
    """
    if rate := re.fullmatch(r"rate\(\s*(\d{1,9})\s+(minute|hour|day)s?\s*\)", text):
        return _translate_rate(int(rate[1]), rate[2])
    wrapped = re.fullmatch(r"cron\((.*)\)", text)
    fields = (wrapped[1] if wrapped else text).split()
    # AWS needs a `?` in one of its day fields. Read with seconds first, that `?` would be in the
    # hour or the month, so no valid expression of ours is taken for one of these.
    if len(fields) != 6 or not (wrapped or "?" in (fields[2], fields[4])):
        return None
    minute, hour, day, month, weekday, year = fields
    # AWS numbers the weekdays from Sunday as 1, and a lone L is the week's last day.
    weekday = _WEEKDAY_NUMBER.sub(lambda number: str(int(number[0]) - 1), weekday)
    ours = " ".join([minute, hour, day, month, "sat" if weekday == "l" else weekday])
    ours = ours.replace("?", "*").upper()
    if year != "*":
        raise ValueError(f"there is no year field; for every year, write {ours!r}")
    return ours


def _translate_rate(count: int, unit: str) -> str:
    minutes = count * {"minute": 1, "hour": 60, "day": 1440}[unit]
    if minutes == 1440:
        return "0 0 * * *"
    if minutes and minutes % 60 == 0 and 1440 % minutes == 0:
        return f"0 */{minutes // 60} * * *"
    if minutes and 60 % minutes == 0:
        return f"*/{minutes} * * * *"
    raise ValueError("a rate that does not divide an hour or a day has no cron expression")
