"""Data that is downloaded once and cached. No loading script runs."""

import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kv_lm_eval.errors import UsageError


@contextmanager
def fetching(what: str, remedy: str = "Download it yourself, and give its folder as --data_dir.") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, its HTTP client and the disk each raise their own
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"Could not get {what} ({reason}). {remedy}") from error


def download_dataset_file(repository: str, name: str, revision: str | None = None) -> Path:
    from huggingface_hub import hf_hub_download

    with fetching(f"{name} from the data set {repository}"):
        return Path(hf_hub_download(repository, name, repo_type="dataset", revision=revision))


def download_url(url: str) -> Path:
    from datasets import DownloadConfig, DownloadManager

    with fetching(url):
        # Without an ETag, a cached file needs no network.
        return Path(DownloadManager(download_config=DownloadConfig(use_etag=False)).download(url))


def hub_rows(repository: str, **part: Any) -> Iterable[dict[str, Any]]:
    from datasets import load_dataset

    with fetching(f"the data set {repository}"):
        return load_dataset(repository, **part)


def longbench_file(name: str) -> zipfile.Path:
    """LongBench's own loader is a script, so its archive is read instead."""
    return zipfile.Path(download_dataset_file("THUDM/LongBench", "data.zip"), f"data/{name}")
