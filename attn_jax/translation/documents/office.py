"""Reads and rewrites the zip archive of XML parts that makes up a Word or Excel file."""

import io
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from attn_jax.errors import UserError
from attn_jax.translation.documents.job import Job
from attn_jax.translation.documents.xml_tree import check_attributes

_MOST_MIB, _MOST_XML_BYTES, _MOST_PARTS, _MOST_ELEMENTS = 512, 2**25, 10_000, 800_000


@contextmanager
def opened(content: bytes, job: Job, kind: str) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if job.has_limits:
                _check_size(archive, job)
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


def _check_size(archive: zipfile.ZipFile, job: Job) -> None:
    parts = archive.infolist()
    in_xml = [part for part in parts if part.filename.endswith((".xml", ".rels"))]
    job.check_size(len(parts), _MOST_PARTS, "parts")
    job.check_size(sum(part.file_size for part in parts) >> 20, _MOST_MIB, "MiB once it is unpacked")
    job.check_size(sum(part.file_size for part in in_xml), _MOST_XML_BYTES, "bytes of XML")
    xml = b"".join(map(archive.read, in_xml))
    job.check_size(xml.count(b"<") - xml.count(b"</"), _MOST_ELEMENTS, "elements of XML")
    check_attributes(xml.decode("latin-1"), job)


def with_parts(archive: zipfile.ZipFile, changed: Mapping[str, str]) -> bytes:
    with zipfile.ZipFile(content := io.BytesIO(), "w") as copy:
        for part in archive.infolist():
            new = zipfile.ZipInfo(part.filename, part.date_time)
            copy.writestr(new, changed.get(part.filename) or archive.read(part), part.compress_type)
    return content.getvalue()
