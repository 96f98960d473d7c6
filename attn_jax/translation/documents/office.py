"""Reads and rewrites the zip archive of XML parts that makes up a Word or Excel file."""

import io
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from attn_jax.errors import UserError
from attn_jax.translation.documents.job import Job

_MOST_BYTES, _MOST_XML_BYTES, _MOST_PARTS = 2**29, 2**26, 10_000  # unpacked
_MOST_ELEMENTS = 600_000


@contextmanager
def opened(content: bytes, job: Job, kind: str) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            parts = archive.infolist()
            xml_bytes = sum(part.file_size for part in parts if part.filename.endswith((".xml", ".rels")))
            if len(parts) > _MOST_PARTS or xml_bytes > _MOST_XML_BYTES or sum(x.file_size for x in parts) > _MOST_BYTES:
                raise UserError(
                    f"{job.name} unpacks to over {_MOST_BYTES >> 20} MiB, {_MOST_XML_BYTES >> 20} MiB of XML or "
                    f"{_MOST_PARTS:,} parts. Split it into smaller files."
                )
            signs = Counter[bytes]()
            for part in (part for part in parts if part.filename.endswith((".xml", ".rels"))):
                xml = archive.read(part)
                signs.update({sign: xml.count(sign) for sign in (b"<", b"</", b"=")})
            job.check_size(signs[b"<"] - signs[b"</"], _MOST_ELEMENTS, "elements of XML")
            job.check_size(signs[b"="], 3 * _MOST_ELEMENTS, "attributes in its XML")
            yield archive
    except UserError:
        raise
    except (
        zipfile.BadZipFile,
        zlib.error,
        OSError,
        EOFError,
        LookupError,
        RuntimeError,
        SyntaxError,
        TypeError,
        ValueError,
    ):
        raise UserError(
            f"{job.name} is not a whole {kind} file, or has a password. Open it and save it again."
        ) from None


def with_parts(archive: zipfile.ZipFile, changed: Mapping[str, str]) -> bytes:
    with zipfile.ZipFile(content := io.BytesIO(), "w") as copy:
        for part in archive.infolist():
            new = zipfile.ZipInfo(part.filename, part.date_time)
            copy.writestr(new, changed.get(part.filename) or archive.read(part), part.compress_type)
    return content.getvalue()
