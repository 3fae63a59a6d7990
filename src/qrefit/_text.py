"""Text from a file that a user has saved."""


def decode(data: bytes) -> tuple[str, str]:
    """The text and its encoding: that of its byte order mark, else UTF-8, else Windows-1252."""
    from bs4 import UnicodeDammit  # Engines and trainers that read no such file need not import it.

    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    return decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
