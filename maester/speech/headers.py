"""The lengths that the headers of WAV and MP3 files state.

FFmpeg reads a file that was cut short as far as it goes, and does not say whether the duration
that it reports is the header's or its own estimate.
"""

import io
import re
from typing import IO, Literal

_BYTE_ORDERS: dict[bytes, Literal["little", "big"]] = {
    b"RIFF": "little",
    b"RF64": "little",
    b"BW64": "little",
    b"RIFX": "big",
}
_SMALLEST_PLACEHOLDER = 10**9
"""A program that streams a WAV file states a size of 0 or a huge one, such as 0xFFFFFFFF (FFmpeg)
or 0x7FFFF000 (SoX). A recording of that size would be far too long for a sample."""
_MP3_LENGTH_HEADER = re.compile(rb"\0*(\xff[\xe0-\xff].{11,36}?)(Xing|Info|VBRI)", re.DOTALL)


def missing_wav_bytes(file: IO[bytes]) -> int:
    """Returns how many bytes of sound a WAV file lacks, or 0 if its header does not tell."""
    file_size = file.seek(0, io.SEEK_END)
    file.seek(0)
    if (order := _BYTE_ORDERS.get(file.read(12)[:4])) is None:
        return 0
    rf64_size = None
    while len(chunk := file.read(8)) == 8:
        name = chunk[:4]
        size = int.from_bytes(chunk[4:], order)
        start = file.tell()
        if name == b"ds64":
            rf64_size = int.from_bytes(file.read(16)[8:], order)
        elif name == b"data":
            size = size if rf64_size is None else rf64_size
            # Some programs state the size of the whole file or of its RIFF chunk here.
            if size >= _SMALLEST_PLACEHOLDER or size in (file_size, file_size - 8):
                return 0
            return max(0, start + size - file_size)
        file.seek(start + size + size % 2)
    return 0


def fewest_mp3_frames(file: IO[bytes]) -> int:
    """Returns how many frames a whole MP3 file has at least, by its Xing, Info or VBRI header.

    The result is 0 for a file without such a header.
    """
    file_size = file.seek(0, io.SEEK_END)
    start = _seek_past_id3_tags(file)
    head = file.read(4096)
    found = _MP3_LENGTH_HEADER.match(head)
    if not found:
        return 0

    def number_at(offset: int) -> int:
        return int.from_bytes(head[found.end() + offset :][:4], "big")

    if found[2] == b"VBRI":
        frames, size = number_at(10), number_at(6)
    else:
        flags = number_at(0)
        frames = number_at(4) if flags & 1 else 0
        size = number_at(8) if flags & 2 else 0
    # Some encoders count the header's own frame. The size alone proves nothing either, as some
    # count the tags, which may have been edited since.
    has_all_bytes = start + found.start(1) + size <= file_size
    return max(0, frames - 1) if has_all_bytes else frames


def _seek_past_id3_tags(file: IO[bytes]) -> int:
    """Moves to the first byte after a file's ID3v2 tags, and returns its offset."""
    start = file.seek(0)
    while len(tag := file.read(10)) == 10 and tag.startswith(b"ID3"):
        size = sum(byte << 7 * place for place, byte in enumerate(reversed(tag[6:])))
        footer = 10 if tag[5] & 0x10 else 0
        start = file.seek(size + footer, io.SEEK_CUR)
    return file.seek(start)
