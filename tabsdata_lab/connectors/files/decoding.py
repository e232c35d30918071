"""From a file's bytes to what the parsers take: uncompressed, and UTF-8 if it is text."""

from __future__ import annotations

import codecs
import shutil
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tabsdata_lab.connectors.files.errors import first_line
from tabsdata_lab.connectors.files.formats import codec_of
from tabsdata_lab.connectors.files.staging import MAX_LINE_BYTES, InputFile, Staging, blocks_of
from tabsdata_lab.exceptions import SourceError
from tabsdata_lab.storage.blocks import BLOCK_BYTES, map_blocks

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}
_SIGNATURES = {
    b"PK\x03\x04": "a workbook or a zip archive. Give format='excel', or unpack it",
    b"\xd0\xcf\x11\xe0": "a workbook. Give format='excel'",
    b"PAR1\x15": "Parquet. Give format='parquet'",
    b"ARROW1\0": "Arrow. Give format='arrow'",
    b"Obj\x01": "Avro. Give format='avro'",
}
# With other code pages allowed, a lone "Größe" is taken for Chinese. They need input_encoding.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


class TextFile(NamedTuple):
    path: Path  # UTF-8, perhaps after a byte order mark
    has_quote: bool
    has_return: bool


def first_bytes(path: Path, count: int = 8) -> bytes:
    with path.open("rb", buffering=0) as file:
        return file.read(count)


def compression_in(path: Path) -> str | None:
    start = first_bytes(path)
    return next((name for magic, name in _COMPRESSIONS.items() if start.startswith(magic)), None)


def decompressed(file: InputFile, staging: Staging) -> InputFile:
    if (codec := compression_in(file.path)) is None:
        return file
    import pyarrow as pa

    plain = staging.new_path("plain")
    with pa.CompressedInputStream(str(file.path), codec) as packed, plain.open("wb") as out:
        try:
            shutil.copyfileobj(packed, out, BLOCK_BYTES)
        except OSError as error:
            if error.errno:
                raise
            raise SourceError(
                f"{file.name!r} is a damaged {codec} file ({first_line(error)}). Fetch it again."
            ) from None
    return file._replace(path=plain)


def decoded(
    file: InputFile,
    encoding: str | None,
    staging: Staging,
    quote: str | None = None,
    limit_lines: bool = True,
) -> TextFile:
    start = first_bytes(file.path, 4096)
    for magic, advice in _SIGNATURES.items():
        if start.startswith(magic):
            raise SourceError(f"{file.name!r} is not text: it is {advice}.")

    def look(block: bytes) -> tuple[bool, bool, bool, int]:
        is_quoted, returns = quote is not None and quote.encode() in block, b"\r" in block
        return block.isascii(), is_quoted, returns, 0 if returns or b"\n" in block else len(block)

    # The first block that is not ASCII shows the encoding, as do the zero bytes of a wide one.
    is_wide = b"\0" in start[:8] or b"\0\n" in start or b"\n\0" in start
    telling, has_quote, has_return, line = 0 if is_wide else None, False, False, 0
    blocks = file.map_blocks(look) if file.map_blocks else map_blocks(file.path, look)
    for number, (is_ascii, is_quoted, returns, unbroken) in enumerate(blocks):
        if telling is None and not is_ascii:
            telling = number
        has_quote, has_return = has_quote or is_quoted, has_return or returns
        line = unbroken and line + unbroken
        if limit_lines and line >= MAX_LINE_BYTES:
            raise long_line(file.name)
    if encoding is None:
        if telling is None:
            return TextFile(file.path, has_quote, has_return)
        with file.path.open("rb") as stream:
            stream.seek(telling * BLOCK_BYTES)
            # The block's only such character may go on past its end.
            encoding = _detect(file, stream.read(BLOCK_BYTES + 4), staging)
    path = _as_utf8(file, encoding, staging)
    if quote is not None and path != file.path:  # not every encoding writes a quote as ASCII does
        has_quote = any(quote.encode() in block for block in blocks_of(path))
    return TextFile(path, has_quote, has_return)


def long_line(name: str) -> SourceError:
    return SourceError(
        f"{name!r} has a line longer than {MAX_LINE_BYTES >> 20} MB, which is the limit. Check its "
        "format, and that its records are on separate lines."
    )


def _detect(file: InputFile, sample: bytes, staging: Staging) -> str:
    import chardet

    encoding = chardet.detect(
        sample, include_encodings=_ENCODINGS, compat_names=False, max_bytes=len(sample)
    )["encoding"]
    if encoding is None:
        raise SourceError(
            f"{file.name!r} holds bytes that are not text. Check its format, or give "
            "input_encoding if it is text."
        )
    if not encoding.startswith("utf"):
        staging.notice(
            f"{file.name!r} is not UTF-8, and was read as Western European text. Confirm that with "
            f"input_encoding={encoding!r}, or give the encoding that it has."
        )
    return encoding


def _as_utf8(file: InputFile, encoding: str, staging: Staging) -> Path:
    codec, errors = codec_of(encoding)
    decoder = codecs.getincrementaldecoder(codec)(errors)
    only_check = codec in ("utf-8", "utf-8-sig") and errors == "strict"
    copy, sound_blocks = staging.new_path("txt"), 0
    with copy.open("wb") as out:
        try:
            for block in blocks_of(file.path):
                text = decoder.decode(block)
                sound_blocks += 1
                if not only_check:
                    out.write(text.encode())
            out.write(decoder.decode(b"", final=True).encode())
        except UnicodeError as error:
            before = getattr(error, "object", b"")[: getattr(error, "start", 0)]
            sound = codecs.iterdecode(islice(blocks_of(file.path), sound_blocks), codec, "ignore")
            lines = 1 + sum(text.count("\n") for text in sound) + before.count(b"\n")
            raise SourceError(
                f"Line {lines:,} of {file.name!r} is not valid {encoding}. Give the file's "
                "encoding, as in input_encoding='cp1252', or correct that line."
            ) from None
    return file.path if only_check else copy
