"""`GET /` and `/playground/`: the playground's files. They contain no secrets and need no key."""

import json
from pathlib import Path

from fastapi import APIRouter, HTTPException, Response

from counterpoint.params.sampling import PRESETS

router = APIRouter(include_in_schema=False)

_STATIC_DIRECTORY = Path(__file__).parents[1] / "playground"
_MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".json": "application/json",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # Allow only this server's files and API. The Trusted Types directives make the browser reject
    # any string that a script assigns as HTML.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}

_FILES = {
    path.name: path.read_bytes()
    for path in _STATIC_DIRECTORY.iterdir()
    if path.suffix in _MEDIA_TYPES
}
_FILES["presets.json"] = json.dumps(PRESETS).encode()
_INDEX_PAGE = _FILES.pop("index.html")  # its links are relative to the root, so only / serves it


@router.get("/")
async def get_index_page() -> Response:
    return Response(_INDEX_PAGE, headers=_HEADERS, media_type=_MEDIA_TYPES[".html"])


@router.get("/playground/{name}")
async def get_static_file(name: str) -> Response:
    if name not in _FILES:
        raise HTTPException(404, "The playground has no such file. Its page is at /.")
    return Response(_FILES[name], headers=_HEADERS, media_type=_MEDIA_TYPES[Path(name).suffix])
