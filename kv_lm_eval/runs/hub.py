"""Data files from the Hugging Face hub. They are plain files, so no loading script runs."""

from pathlib import Path

from kv_lm_eval.errors import UsageError


def download_dataset_file(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, repo_type="dataset"))
    except Exception as error:  # the hub, its HTTP client and the disk each raise their own
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"Could not get {name} from the data set {repository} ({reason}). "
            "Download it yourself, and give its folder as --data_dir."
        ) from error
