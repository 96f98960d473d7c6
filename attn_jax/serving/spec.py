"""Describes the API in Swagger 2."""

from typing import Any

_FIELDS = {
    "q": "The text. In JSON it may be a list of texts.",
    "file": "The file. Its name tells its kind.",
    "source": "The code of its language, or auto.",
    "target": "The code of the language to translate to.",
    "format": "text or html.",
    "column": "The name or number of a table's column.",
    "encoding": "Of a file that is not in UTF-8 and does not state its own, such as cp1252.",
    "progress_id": "A random text of up to 35 characters. GET /progress/ and that text tells how far the file is.",
    "api_key": "If the server asks for one.",
}
_ROUTES = {  # each with its summary and, if it is posted, its fields
    "/languages": ("List the languages, each with its targets", ()),
    "/frontend/settings": ("Give the limits, and the kinds of file", ()),
    "/health": ("Say whether the server is ready", ()),
    "/translate": ("Translate text", ("q", "source", "target", "format", "api_key")),
    "/translate_file": (
        "Translate a file",
        ("file", "source", "target", "column", "encoding", "progress_id", "api_key"),
    ),
    "/detect": ("Tell the language of a text", ("q", "api_key")),
}


def spec(version: str) -> dict[str, Any]:
    answers = {"200": {"description": "The result, in JSON."}, "default": {"description": "JSON with an error."}}
    paths = {}
    for path, (summary, names) in _ROUTES.items():
        consumes = ["multipart/form-data" if "file" in names else "application/x-www-form-urlencoded"]
        form = {"consumes": consumes, "parameters": list(map(_field, names))} if names else {}
        paths[path] = {"post" if names else "get": {"summary": summary, **form, "responses": answers}}
    # Clients know the API by this title.
    info = {"title": "LibreTranslate", "description": "LibreTranslate's API, served by attn-jax.", "version": version}
    return {"swagger": "2.0", "info": info, "paths": paths}


def _field(name: str) -> dict[str, Any]:
    kind, is_required = "file" if name == "file" else "string", name in ("q", "file", "target")
    return {"name": name, "in": "formData", "type": kind, "required": is_required, "description": _FIELDS[name]}
