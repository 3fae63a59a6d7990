"""Text from a file that a user has saved."""

_ENCODINGS = ["utf-8", "windows-1252"]


def decode(data: bytes) -> tuple[str, str | None]:
    """The text and its encoding: that of its byte order mark, else UTF-8, else Windows-1252.

    If it is none of these, the encoding is None, and only the text's ASCII can be trusted.
    """
    from bs4 import UnicodeDammit  # Engines and trainers that read no such file need not import it.

    decoded = UnicodeDammit(data, user_encodings=_ENCODINGS)
    encoding = decoded.original_encoding or "utf-8"
    is_guess = encoding not in (*_ENCODINGS, decoded.detector.sniffed_encoding)
    return decoded.unicode_markup or "", None if is_guess or decoded.contains_replacement_characters else encoding
