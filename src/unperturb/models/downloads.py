"""Downloads: a model's files from the Hugging Face hub, and a paper's checkpoint from its authors' address."""

import hashlib
import re
import sys
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from threading import Thread
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from filelock import FileLock
from huggingface_hub import HfApi, constants, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils.tqdm import tqdm

from unperturb._util.progress import download_bar
from unperturb.errors import UnperturbError, foreign_code, summary, warn
from unperturb.models.specs import Checkpoint, Repository

_PATIENCE = 30  # seconds of silence from the server
_PATIENCE_WITH_COPY = 3  # from the hub, for a model that is cached
_REMEMBERED = 60  # seconds for which a silent hub is not asked again: one command looks a model up many times
_unreachable_until: dict[str, float] = {}
_CHUNK = 1 << 20
_RANGE = re.compile(r"bytes (?P<start>\d+)-\d+/(?P<total>\d+)")


class _Silent(tqdm):
    """A few small files, usually cached, need no progress bars."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def fetch_configs(name: str) -> Repository:
    """A hub model whose configs have arrived. If the hub cannot be reached, its cached copy as a plain folder."""
    if (cached := _cached(name)) and not _is_reachable(name):
        return Repository(cached)  # since each library would otherwise wait for the hub too
    folder: Future[str] = Future()

    def fetch() -> None:
        try:
            patterns = ["*config.json", "model_index.json"]
            folder.set_result(snapshot_download(name, allow_patterns=patterns, tqdm_class=_Silent))
        except Exception as error:
            folder.set_exception(error)

    Thread(target=fetch, daemon=True).start()  # its first request has no time limit, and takes none
    if not wait([folder], _PATIENCE).done:
        raise UnperturbError(f"there is no such folder here, and the hub did not answer in {_PATIENCE} seconds")
    try:
        with foreign_code():
            return Repository(Path(folder.result()), name)
    except UnperturbError as error:
        raise UnperturbError(f"there is no such folder here, and the hub says: {summary(error)}") from error


def _cached(name: str) -> Path | None:
    """The model's folder in the cache, if it holds more than configs."""
    with suppress(UnperturbError), foreign_code():
        folder = Path(snapshot_download(name, allow_patterns=["*config.json"], local_files_only=True))
        return folder if any(path.suffix != ".json" and path.is_file() for path in folder.rglob("*")) else None
    return None


def _is_reachable(name: str) -> bool:
    if time.monotonic() < _unreachable_until.get(constants.ENDPOINT, 0):
        return False
    try:
        # `snapshot_download` explains, or overcomes, a refusal and the offline mode.
        with suppress(HfHubHTTPError, OfflineModeIsEnabled):
            HfApi().model_info(name, timeout=_PATIENCE_WITH_COPY)
    except Exception:  # the hub's HTTP library differs between its versions, and so do these
        _unreachable_until[constants.ENDPOINT] = time.monotonic() + _REMEMBERED
        return False
    return True


def fetch_file(name: str, commit: str, file: str) -> None:
    with foreign_code():
        snapshot_download(name, revision=commit, allow_patterns=[file])


def fetched(checkpoint: Checkpoint) -> Path:
    """The file in the cache, which is hashed at every load: a user may have put it there."""
    path = checkpoint.path
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):  # the workers of a run all ask at once
            if not path.exists():
                _download(checkpoint, path)
    found = _sha256(path)
    if checkpoint.sha256 is None:
        warn(f"no hash is known for {path.name}, so it is not verified. This copy's SHA-256 is {found}")
    elif found != checkpoint.sha256:
        raise UnperturbError(f"{path} {_mismatch(found, checkpoint)}. Delete it, and it is downloaded again")
    if checkpoint.non_commercial:
        warn(f"the licence of {checkpoint.summary} is {checkpoint.licence}")
    return path


def _download(checkpoint: Checkpoint, path: Path) -> None:
    """Goes on from where an earlier try stopped. The file gets its name only when it is whole."""
    notice = f"Downloading {checkpoint.summary} from {checkpoint.url} to {path}."
    print(f"{notice} Its licence is {checkpoint.licence}.", file=sys.stderr)
    partial, etag = Path(f"{path}.partial"), Path(f"{path}.etag")
    partial.touch()
    while True:
        before = partial.stat().st_size
        try:
            _fetch_rest(checkpoint.url, partial, etag)
            break
        except (OSError, HTTPException) as error:
            if partial.stat().st_size <= before:  # otherwise the connection dropped, and another may get further
                cause = error if isinstance(error, HTTPError) else getattr(error, "reason", error)
                raise UnperturbError(
                    f"the download of {checkpoint.url} stopped: {summary(cause)}. "
                    f"The same command resumes it, or you can put the file at {path} yourself"
                ) from error
    etag.unlink(missing_ok=True)
    if checkpoint.sha256 is not None and (found := _sha256(partial)) != checkpoint.sha256:
        partial.unlink()
        raise UnperturbError(f"the download {_mismatch(found, checkpoint)}, so it was deleted")
    partial.replace(path)


def _fetch_rest(url: str, partial: Path, etag: Path) -> None:
    """Appends what `partial` lacks. If the server's file has changed, or it sends no ranges, it starts again."""
    have = partial.stat().st_size
    headers = {"Range": f"bytes={have}-"} if have else {}
    if have and etag.exists():
        headers["If-Range"] = etag.read_text(encoding="latin-1")
    try:
        response = urlopen(Request(url, headers=headers), timeout=_PATIENCE)
    except HTTPError as error:
        error.close()
        if not have or error.code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            raise
        if error.headers["Content-Range"] != f"bytes */{have}":  # otherwise it is all here
            partial.write_bytes(b"")
            _fetch_rest(url, partial, etag)
        return
    with response:
        start, total = _extent(response, have)
        with partial.open("ab" if start else "wb") as file, download_bar() as bar:
            task = bar.add_task(partial.stem, total=total, completed=start)
            if not start:
                etag.unlink(missing_ok=True)
                if tag := response.headers["ETag"]:
                    etag.write_text(tag, encoding="latin-1")
            while chunk := response.read1(_CHUNK):
                bar.advance(task, file.write(chunk))
    if total is not None and partial.stat().st_size < total:
        raise HTTPException("the connection was closed early")


def _extent(response: HTTPResponse, have: int) -> tuple[int, int | None]:
    """Where in the file the response starts, and the file's length if it says."""
    if response.headers.get_content_type() == "text/html":
        raise HTTPException("the answer is a web page, perhaps a proxy's")
    if response.status != HTTPStatus.PARTIAL_CONTENT:
        return 0, response.length
    sent = _RANGE.fullmatch(response.headers["Content-Range"] or "")
    if not sent or int(sent["start"]) != have:
        raise HTTPException("the server sent another part than was asked for")
    return have, int(sent["total"])


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _mismatch(found: str, checkpoint: Checkpoint) -> str:
    return f"has the SHA-256 {found}, and the published file has {checkpoint.sha256}"
