"""Sends a release to the hub."""

import logging
import re
from pathlib import Path

from ggufsmith.core.errors import InputError
from ggufsmith.core.hub import blame_hub, retried
from ggufsmith.publishing.folder import documents
from ggufsmith.publishing.report import Report

log = logging.getLogger(__name__)


def check_repo(repo: str) -> None:
    if not re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", repo, re.ASCII) or re.search(r"--|\.\.|[.-]$", repo):
        raise InputError(f"cannot upload to {repo!r}: a repository is named like OWNER/NAME")


def upload_release(report: Report, folder: Path, repo: str, public: bool) -> None:
    """One commit, with only the files that passed and that are still as they were then."""
    from huggingface_hub import CommitOperationAdd, HfApi

    check_repo(repo)
    if not any(file.passed for file in report.files):
        log.warning("no file passed, so nothing is uploaded")
        return
    with blame_hub(repo, "the upload failed"):
        files = {name: CommitOperationAdd(name, folder / name) for name in report.checksums}
        if changed := [name for name, file in files.items() if file.upload_info.sha256.hex() != report.checksums[name]]:
            raise InputError(f"{changed[0]}: it has changed since it was validated, so nothing is uploaded")
        api = HfApi()
        repo = retried(lambda: api.create_repo(repo, private=not public, exist_ok=True)).repo_id
        if not (public or retried(lambda: api.model_info(repo)).private):
            raise InputError(f"{repo}: the repository exists and is public; say --public to publish to it")
        texts = [CommitOperationAdd(name, text.encode()) for name, text in documents(report, repo).items()]
        message = f"Add {', '.join(file.preset for file in report.files if file.passed)}"
        retried(lambda: api.create_commit(repo, [*files.values(), *texts], commit_message=message))
    log.info("uploaded %d files to %s", len(files) + len(texts), repo)
